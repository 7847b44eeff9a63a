"""How `CodeRepair` is used from files and from the command line."""

from aupair_dspy.profile import Profile

PROFILE = Profile(
    signature="problem -> code",
    inputs=("problem", "public_tests", "guess"),
    optional=("public_tests", "guess", "code"),
    lists=("public_tests", "tests"),
    demo="aupair_domains.code.demo:demo",
)
