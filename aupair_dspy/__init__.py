"""AuPair for DSPy: mine pairs of wrong and better answers, select complementary ones, keep the best answer."""

from typing import TYPE_CHECKING

from aupair_dspy import lazy
from aupair_dspy.errors import AuPairError, DataError, OutageError, SetupError, StorageError

if TYPE_CHECKING:
    from aupair_dspy.conformance import check_domain
    from aupair_dspy.data import load_examples
    from aupair_dspy.domain import Domain, Verdict
    from aupair_dspy.evaluation import paired_interval
    from aupair_dspy.judge import Judge
    from aupair_dspy.metric import find_domain
    from aupair_dspy.moves import Afresh, Library, Move, Nearest, Pair, Repair, Resample, Solved
    from aupair_dspy.optimizer import AuPair
    from aupair_dspy.portfolio import Portfolio
    from aupair_dspy.recipe import Recipe

_HOMES = {
    "conformance": "check_domain",
    "data": "load_examples",
    "domain": "Domain Verdict",
    "evaluation": "paired_interval",
    "judge": "Judge",
    "metric": "find_domain",
    "moves": "Afresh Library Move Nearest Pair Repair Resample Solved",
    "optimizer": "AuPair",
    "portfolio": "Portfolio",
    "recipe": "Recipe",
}

__all__ = [
    "Afresh",
    "AuPair",
    "AuPairError",
    "DataError",
    "Domain",
    "Judge",
    "Library",
    "Move",
    "Nearest",
    "OutageError",
    "Pair",
    "Portfolio",
    "Recipe",
    "Repair",
    "Resample",
    "SetupError",
    "Solved",
    "StorageError",
    "Verdict",
    "check_domain",
    "find_domain",
    "load_examples",
    "paired_interval",
]


__getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
