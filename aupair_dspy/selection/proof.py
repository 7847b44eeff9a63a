"""Whether examples really beat resampling, judged free of the luck that made an arm the leader."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

PROMISING, LIKELY, CLEAR, CERTAIN = 0.0, 1.0, 2.0, 2.7
"""Standard errors past which to go on after the first positions, keep the picks, trust them, and stop gathering proof.

The bar for keeping them is low, since useless examples cost some tokens while missing useful ones costs answers.
"""
_FEWEST_TELLING = 8


class Proof:
    """A paired test on fresh cells: those asked for when their arm was already in the lead.

    Each is compared with resampling on the same problem. Comparisons on one problem share its luck, so they are summed
    and count as one.
    """

    def __init__(self) -> None:
        self._sums: dict[int, float] = defaultdict(float)

    def add(self, differences: Iterable[tuple[int, float]]) -> None:
        """Take in problems, each with what a fresh cell gained there over resampling."""
        for problem, difference in differences:
            self._sums[problem] += difference

    @property
    def lead(self) -> float:
        """By how many standard errors the leaders are ahead."""
        spread = math.hypot(*self._sums.values())
        return math.fsum(self._sums.values()) / spread if spread else 0.0

    @property
    def is_thin(self) -> bool:
        """Whether so few problems told the leaders from resampling that a real gain could have gone unseen."""
        return sum(map(bool, self._sums.values())) < _FEWEST_TELLING
