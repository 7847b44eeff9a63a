"""The hard caps on calls and money, and how many requests may be in flight."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from aupair_dspy.errors import AuPairError
from aupair_dspy.run.journal import Journal
from aupair_dspy.run.prices import Prices

FIRST_WINDOW = 4
"""Requests in flight before any has been answered, so that a bad key or a low rate limit costs few calls."""


class CappedError(AuPairError):
    """The next request would pass a cap."""


@dataclass(frozen=True)
class Usage:
    """What some work took.

    Attributes:
        calls: Requests sent to a model, failed ones included.
        cost: Dollars paid for the answers that have a known price.
        asked: Requests that were answered, by the model, a cache or the journal. Every run agrees on it.
        worth: What those answers cost when they were new.
        unpriced: How many of them have no known price.
    """

    calls: int = 0
    cost: float = 0.0
    asked: int = 0
    worth: float = 0.0
    unpriced: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def total(cls, parts: Iterable[Usage]) -> Usage:
        """Add up usages. The result does not depend on their order."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        sums: list[Any] = [math.fsum(column) if isinstance(column[0], float) else sum(column) for column in columns]
        return cls(*sums)

    @property
    def dollars(self) -> float | None:
        """The cost, or `None` if some of it is not known."""
        return None if self.unpriced else self.cost


@dataclass
class Account:
    """Admits each request before it is sent, and is told how it ended. It goes on from what the journal holds.

    Attributes:
        phase_caps: Lower caps on the calls of some phases.
        retries: The least number of retries for a request; a model's own `num_retries` may be higher.
        by_phase: Requests sent so far in each phase.
        cost: Dollars paid for answers.
        held: The worst case of requests that are in flight, or that ended in a way that may have been billed.
        window: How many requests may be in flight. It halves under rate limits and grows with answers.
        widest: The most that it grows to.
        closed: Once set, no request is admitted.
        failures: Requests that have failed since the last answer.
    """

    max_calls: float = math.inf
    max_cost: float | None = None
    prices: Prices = field(default_factory=dict)
    journal: Journal = field(default_factory=Journal)
    phase_caps: Mapping[str, int] = field(default_factory=dict)
    retries: int = 0
    window: float = math.inf
    widest: float = math.inf
    closed: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        sent, ended = self.journal.past("sent"), self.journal.past("ended")
        self.by_phase = Counter(sent[number]["phase"] for number in sent if not ended.get(number, {}).get("cached"))
        self.cost: float = sum(record["cost"] or 0.0 for record in ended.values())
        self.held: float = sum(sent[number]["worst"] for number in sent if ended.get(number, {}).get("unsure", True))
        self.replies = {record["key"]: record for record in ended.values() if "reply" in record}
        self.answered = bool(self.replies)
        self.failures = 0
        self._last: int = max(sent, default=0)
        self._in_flight: dict[int, float] = {}
        self._slowed_at = 0
        self._lock = threading.Lock()

    @property
    def calls(self) -> int:
        """Requests sent so far."""
        return sum(self.by_phase.copy().values())

    def admit(self, worst: float, phase: str) -> int | None:
        """Count a request that costs at most `worst`, and return its number, or `None` if it has to wait.

        Raises:
            CappedError: It cannot be afforded.
        """
        with self._lock:
            short = self.max_cost is not None and self.cost + self.held + worst > self.max_cost
            short = (
                short or self.calls >= self.max_calls or self.by_phase[phase] >= self.phase_caps.get(phase, math.inf)
            )
            # A request in flight may yet turn out cheaper than its worst case, or be a cache hit.
            if self.closed.is_set():
                raise AuPairError("The run was stopped.")
            if short and not self._in_flight:
                raise CappedError("The cap on calls or money has been reached.")
            if short or len(self._in_flight) + 1 > min(self.window, self.widest):
                return None
            self.journal.append("sent", self._last + 1, worst=worst, phase=phase)
            self._last += 1
            self.by_phase[phase] += 1
            self.held += worst
            self._in_flight[self._last] = worst
            return self._last

    def answer(self, number: int, phase: str, *, cost: float | None, cached: bool, **record: object) -> None:
        """Settle a request that was answered."""
        with self._lock:
            self.held -= self._in_flight.pop(number)
            self.by_phase[phase] -= cached
            self.cost += cost or 0.0
            self.answered, self.failures = True, 0
            self.window += 1 / self.window if self._slowed_at else FIRST_WINDOW - 1
        self.journal.append("ended", number, cost=cost, cached=cached, unsure=False, **record)

    def fail(self, number: int, error: BaseException, *, unsure: bool, rate_limited: bool) -> None:
        """Settle a request that failed. If it is `unsure` whether it was billed, its worst case stays held."""
        with self._lock:
            # Requests that were already in flight at the last halving say nothing about the new window.
            if rate_limited and number > self._slowed_at and self.window < math.inf:
                self.window, self._slowed_at = max(1.0, min(self.window, len(self._in_flight)) / 2), self._last
            worst = self._in_flight.pop(number)
            self.held -= 0.0 if unsure else worst
            self.failures += 1
        # The provider's message may quote the key, so only the kind of error is kept.
        self.journal.append("ended", number, cost=None, unsure=unsure, error=type(error).__name__)
