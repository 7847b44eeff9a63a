"""Whether examples really beat resampling, judged free of the luck that made an arm the leader."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

PROMISING, CERTAIN = 0.5, 2.7
"""Standard errors at which to go on past the first positions, and to stop gathering proof."""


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
    def holds(self) -> bool:
        """Whether to keep the picks.

        Useless examples cost some tokens, while missing useful ones costs answers. Few problems can hide a large gain,
        so they need to show less.
        """
        return self.lead >= min(1.65, max(1.25, math.sqrt(len(self._sums)) / 6))
