"""The rarer settings of a compile, and how its budget is shared out."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from aupair_dspy.errors import SetupError

GUESSING, MINING, SELECTION = "first guesses", "mining", "selection"
GUESS_SHARE = 0.2
MINING_SHARE = 0.25
"""The most of the budget that these phases plan to use. What they leave goes to selection."""
RETRIES = 6
"""The least number of retries for a request of a compile or an evaluation, which has more to lose than one question."""
_RAY_ADDRESS = re.compile(r"auto|(ray://)?[\w.:\[\]-]+:\d+")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Settings for `AuPair(recipe=...)`. The strings "auto" and "paper" stand for a recipe with that `method`.

    Attributes:
        method: "auto" measures adaptively among all kinds of move; "paper" is the published method.
        k: The most pairs that the paper's mining shows in one prompt.
        tolerance: The least mean gain for which the paper's extraction takes a pair.
        skip_bad_examples: Leave out examples that cannot be scored, in place of stopping with a list of them.
        prices: Dollars for a million input tokens and for a million output tokens, by model name. They replace
            litellm's.
        progress: Whether to show progress on standard error.
        ray: The address of a running Ray cluster to score answers on: "HOST:PORT", "ray://HOST:PORT" or "auto". It
            does not change the result, so a run may resume with another address or with none.
    """

    method: Literal["auto", "paper"] = "auto"
    k: int = 32
    tolerance: float = 0.001
    skip_bad_examples: bool = False
    prices: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    progress: bool = True
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.method not in ("auto", "paper"):
            raise SetupError(f"There is no recipe {self.method!r}. Use 'auto', 'paper' or a Recipe.")
        if self.ray is not None and not (isinstance(self.ray, str) and _RAY_ADDRESS.fullmatch(self.ray)):
            raise SetupError(
                f"{self.ray!r} is no address of a Ray cluster. Start one with `ray start --head`, and give HOST:PORT, "
                "ray://HOST:PORT or auto."
            )
        require_count("k", self.k)
        require_amount("tolerance", self.tolerance)
        if not isinstance(self.prices, Mapping) or any(
            not isinstance(price, tuple | list) or len(price) != 2 for price in self.prices.values()
        ):
            raise SetupError("prices maps a model's name to two prices, as in {'openai/my-model': (0.5, 1.5)}.")
        for rate in (rate for price in self.prices.values() for rate in price):
            require_amount("A price", rate)


def require_count(name: str, value: int) -> int:
    """Return a setting that must be a whole number from 1 up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise SetupError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def require_amount(name: str, value: float) -> float:
    """Return a setting that must be a finite number from 0 up."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise SetupError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def reserve(max_calls: int) -> int:
    """Return the calls kept back for retries: enough for faults in 5% of requests, with room for bad luck."""
    return int(0.05 * max_calls + 0.7 * math.sqrt(max_calls))


def phase_caps(max_calls: int) -> dict[str, int]:
    """Return hard caps that keep faults in an early phase from eating selection's calls.

    They allow for an adapter fallback on every attempt.
    """
    return {
        phase: min(max_calls, math.ceil(2 * share * max_calls) + reserve(max_calls))
        for phase, share in ((GUESSING, GUESS_SHARE), (MINING, MINING_SHARE))
    }
