"""Answers one problem at inference, where a failed attempt must not lose the others' answer."""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from aupair_dspy import judging
from aupair_dspy.attempt import Answer, Draw, Program
from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import OUTAGES
from aupair_dspy.moves import Move
from aupair_dspy.run.faults import is_about_the_prompt, is_transient
from aupair_dspy.run.gate import Tab
from aupair_dspy.run.prices import Prices
from aupair_dspy.run.threads import off_loop, take_turn
from aupair_dspy.series import NO_ANSWER, Attempt, Outcome, Series

logger = logging.getLogger(__name__)

_FAILURES = (dspy.LMError, *OUTAGES)


class Answered(dspy.Prediction):
    """The winning prediction. `aupair` is an attribute and not a field, so the fields are the program's own."""

    aupair: Outcome = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Made:
    """An attempt, with the program's own answer."""

    attempt: Attempt
    answer: Answer


class Inquiry:
    """The work on one problem. The caller runs each `wave`, on threads or on an event loop, and `add`s the results."""

    def __init__(
        self, program: Program, domain: Domain, inputs: Mapping[str, Any], moves: Sequence[Move], n: int, prices: Prices
    ) -> None:
        program.models()
        self._program, self._domain, self._work = program, domain, Tab.inside_current(prices)
        self._problem = program.pose(inputs, domain)
        self._made: list[Made] = []
        self._verdicts: dict[bytes, Verdict] = {}
        self._verifying: dict[bytes, threading.Lock] = {}
        if self._problem.guess is not None:
            self._made.append(self._verified(None, Answer(dspy.Prediction(**self._problem.guess)), self._tab()))
        self._series = Series(moves, n, self._made[0].attempt if self._made else None)

    def wave(self, width: int) -> list[Draw]:
        """Return the draws to make next; none once the winner is settled."""
        return [
            Draw(self._program, self._problem, move, take=take, guess=self._series.guess, seed=0)
            for move, take in self._series.wave(width)
        ]

    def attempt(self, draw: Draw) -> Made:
        """Make and verify one attempt."""
        tab = self._tab()
        try:
            answer = draw.run(tab)
        except _FAILURES as error:
            answer = Answer(error=error)
        return self._verified(draw.move, answer, tab)

    async def aattempt(self, draw: Draw) -> Made:
        """Do as `attempt`, without blocking the event loop."""
        await take_turn()
        tab = self._tab()
        try:
            answer = await draw.arun(tab)
        except _FAILURES as error:
            answer = Answer(error=error)
        return await off_loop(lambda: self._verified(draw.move, answer, tab))

    def add(self, wave: Sequence[Made]) -> None:
        """Take a wave's results, in order. A provider's refusal is raised at once, unless the model has answered."""
        self._made += wave
        self._series.add([made.attempt for made in wave])
        errors = [made.answer.error for made in self._made if made.attempt.move is not None]
        if all(isinstance(e, dspy.LMError) and not (is_transient(e) or is_about_the_prompt(e)) for e in errors):
            raise errors[0]  # type: ignore[misc]

    def result(self) -> Answered:
        """Return the winner's prediction, and add its steps to the trace. If every attempt failed, raise why."""
        outcome = self._series.outcome()
        errors = [made.answer.error for made in self._made if made.attempt.move is not None]
        outages = [error for error in errors if isinstance(error, _FAILURES)]
        best = self._made[outcome.winner].answer
        # Handing back the caller's own guess would pass an outage off as a failure to repair it.
        if best.prediction is None or (outages and all(errors)):
            raise outages[0] if outages else best.error  # type: ignore[misc]
        if (trace := dspy.settings.trace) is not None:
            trace.extend(best.trace)
            del trace[: max(0, len(trace) - dspy.settings.max_trace_size)]
        prediction = Answered(**best.prediction)  # type: ignore[no-untyped-call]
        prediction.aupair = outcome
        return prediction

    def _tab(self) -> Tab:
        work = self._work
        return Tab(work.account, work.name, work.phase, repeats=work.repeats)

    def _verdict(self, prediction: dspy.Prediction, judged: Mapping[str, Any], tab: Tab) -> Verdict:
        """Verify an answer unless an identical one has been. The attempt that does so pays for a judge's calls."""
        try:  # Unlike a digest, a pickle tells apart objects that print alike.
            key = pickle.dumps(judging.read_by(self._domain, prediction, judged))
        except Exception:  # An object's own pickling may raise anything.
            return judging.verify(self._domain, self._problem, prediction, tab)
        with self._verifying.setdefault(key, threading.Lock()):
            if key not in self._verdicts:
                self._verdicts[key] = judging.verify(self._domain, self._problem, prediction, tab)
            return self._verdicts[key]

    def _verified(self, move: Move | None, answer: Answer, tab: Tab) -> Made:
        if answer.prediction is not None:
            if move is not None and answer.seen is None:
                logger.warning("The program did not call %r, so '%s' had no effect.", self._program.target, move)
            try:
                answer.prediction, judged = judging.cleaned(self._domain, answer.prediction)
                verdict = self._verdict(answer.prediction, judged, tab)
                return Made(Attempt(move, judged, verdict, usage=tab.usage), answer)
            except _FAILURES as error:
                if move is None:
                    raise
                answer = Answer(error=error)
        return Made(Attempt(move, {}, NO_ANSWER, type(answer.error).__name__, tab.usage), answer)
