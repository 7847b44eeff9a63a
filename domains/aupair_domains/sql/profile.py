"""How `TextToSQL` is used from files and from the command line."""

from aupair_domains.sql.address import Address
from aupair_dspy.profile import Profile


def locate(database: str) -> str:
    """Return a file's absolute path, or a server's URL without its password."""
    address = Address.of(database)
    return address.public if address.server() else str(address.file())


PROFILE = Profile(
    signature="question, schema -> sql",
    inputs=("question", "database", "evidence", "guess"),
    labels=("sql",),
    optional=("database", "evidence", "guess"),
    places=("database",),
    locate=locate,
    demo="aupair_domains.sql.demo:demo",
)
