"""How `TextToSQL` is used from files and from the command line."""

from aupair_domains.sql.address import Address
from aupair_dspy.profile import Profile


def _locate(database: str) -> str:
    address = Address.of(database)
    return database if address.server() else str(address.file())


PROFILE = Profile(
    signature="question, schema -> sql",
    inputs=("question", "database", "evidence", "guess"),
    labels=("sql",),
    optional=("database", "evidence", "guess"),
    locate=_locate,
    hide=lambda database: Address.of(database).public,
    demo="aupair_domains.sql.demo:demo",
)
