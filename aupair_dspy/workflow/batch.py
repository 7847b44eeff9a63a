"""Answers many problems in order, so that one failure loses no other answer."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import dspy

from aupair_dspy.errors import SetupError
from aupair_dspy.inquiry import Answered
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.run.account import FIRST_WINDOW, Account, CappedError
from aupair_dspy.run.gate import Tab
from aupair_dspy.run.prices import bounded_tariff
from aupair_dspy.run.progress import Progress
from aupair_dspy.run.threads import map_all

_REFUSALS = (dspy.LMAuthError, dspy.LMBillingError, dspy.LMConfigurationError, dspy.LMUnsupportedModelError)
_OUTAGE = 32
"""Requests that may fail in a row before the fault is taken to be the provider's, and not some problems'."""
_NOT_ANSWERED = SetupError("Not answered, as the work was stopped.")


@dataclass(frozen=True)
class Reply:
    """The answer to the problem at `place`, or why there is none."""

    place: int
    prediction: Answered | None = None
    error: BaseException | None = None


def answer_all(
    portfolio: Portfolio,
    problems: Sequence[Mapping[str, Any]],
    deliver: Callable[[Reply], None],
    *,
    num_threads: int = 16,
    max_calls: int | None = None,
    max_cost: float | None = None,
) -> None:
    """Call `deliver` once for each problem, in order, as soon as it and all before it are done, whatever happens.

    A problem's own failure is delivered, and the work goes on. Ctrl-C, a cap, and a fault that every problem would
    meet stop the work: all problems are still delivered, and then that error is raised.
    """
    prices = portfolio.recipe.prices
    if max_cost is not None:
        for lm in portfolio.aimed().models():
            bounded_tariff(lm, prices)
    account = Account(max_calls or math.inf, max_cost, prices, window=FIRST_WINDOW)
    expected = min(len(problems) * portfolio.n, account.max_calls)
    progress = Progress(account, expected, visible=portfolio.recipe.progress and len(problems) > 1)
    queue = _InOrder(deliver)

    def answer(place: int) -> None:
        try:
            with dspy.context(aupair_tab=Tab(account), trace=[]):
                reply = Reply(place, cast(Answered, portfolio(**problems[place])))
        except Exception as error:  # The user's program may raise anything on one problem.
            reply = Reply(place, error=error)
        queue.put(reply)
        progress.facts["problems"] = f"{queue.count}/{len(problems)}"
        if reply.error is not None and _stops_all(reply.error, account):
            raise reply.error

    try:
        with progress.shown():
            progress.begin("answering")
            map_all(answer, range(len(problems)), num_threads)
    finally:
        queue.close(len(problems))
        account.closed.set()


def _stops_all(error: BaseException, account: Account) -> bool:
    outage = isinstance(error, dspy.LMError) and not isinstance(error, dspy.ContextWindowExceededError)
    return isinstance(error, (CappedError, SetupError, *_REFUSALS)) or (outage and account.failures >= _OUTAGE)


class _InOrder:
    """Passes replies on in the order of their places."""

    def __init__(self, deliver: Callable[[Reply], None]) -> None:
        self.count = 0
        self._deliver, self._next = deliver, 0
        self._waiting: dict[int, Reply] = {}
        self._lock = threading.Lock()

    def put(self, reply: Reply) -> None:
        with self._lock:
            self.count += 1
            self._waiting[reply.place] = reply
            while self._next in self._waiting:
                self._next += 1
                self._deliver(self._waiting.pop(self._next - 1))

    def close(self, total: int) -> None:
        """Deliver all that is left. Replies that come later are dropped."""
        with self._lock:
            left, self._next = range(self._next, total), total
            for place in left:
                self._deliver(self._waiting.pop(place, Reply(place, error=_NOT_ANSWERED)))
