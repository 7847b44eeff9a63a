"""AuPair for DSPy: mine pairs of wrong and better answers, select complementary ones, keep the best answer."""

from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import AuPairError, DataError, OutageError, SetupError

__all__ = ["AuPairError", "DataError", "Domain", "OutageError", "SetupError", "Verdict"]
