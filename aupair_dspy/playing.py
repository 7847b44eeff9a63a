"""Plays lists of moves on labelled problems as inference would, with no more problems under way than the caps allow."""

from __future__ import annotations

import functools
import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from aupair_dspy.attempt import Problem
from aupair_dspy.moves import Move
from aupair_dspy.run.account import CappedError, Usage
from aupair_dspy.runner import Job, Runner, Trial, usage_of
from aupair_dspy.series import Series

_SAMPLE = 32
"""The latest attempts, which say what the next will take."""


class Played(NamedTuple):
    """One method's attempts on one problem."""

    trials: list[Trial]
    winner: int

    @property
    def usage(self) -> Usage:
        """What they would take at inference, where an answer that comes twice is verified once."""
        records = {key: record for trial in self.trials for key, record in trial.records.items()}
        return Usage.total(Usage(**record["usage"]) for record in records.values())


class Match:
    """Plays each of the methods with 1 to `n` attempts. They share the attempts that they have in common."""

    def __init__(self, runner: Runner, methods: Mapping[str, Sequence[Move]], n: int) -> None:
        self._runner, self._methods, self._n = runner, methods, n
        self._finished = self._attempts = 0
        self._sample: list[Trial] = []
        self._sampled = threading.Event()

    def play(self, problems: Sequence[Problem]) -> Iterator[tuple[Problem, dict[str, list[Played]]]]:
        """Yield the problems in order with their plays, up to the first that a cap cuts short.

        Hard problems take longest, so keeping whichever happened to finish would flatter every method.
        """
        pool, waiting = self._runner.pool, deque(problems)
        started: deque[tuple[Problem, list[Future[list[Played] | None]]]] = deque()
        while waiting or started:
            while waiting and (not started or self._has_room(len(started))):
                problem = waiting.popleft()
                play = functools.partial(self._play_each_n, problem)
                started.append((problem, pool.submit(play, list(self._methods.values()))))
            problem, futures = started.popleft()
            plays = [found for found in pool.results(futures) if found is not None]
            if len(plays) < len(futures):
                pool.results([future for _, futures in started for future in futures])  # To record what is paid for.
                return
            self._finished += 1
            self._attempts += sum(len(found[-1].trials) for found in plays)
            yield problem, dict(zip(self._methods, plays, strict=True))

    def _has_room(self, under_way: int) -> bool:
        """Whether the caps should see one more problem to its end. Calls on one that is left unfinished are lost."""
        account = self._runner.account
        if account.max_calls == math.inf and account.max_cost is None:
            return True
        self._sampled.wait()
        sample = self._sample[-_SAMPLE:]
        if not sample:  # The problems so far needed no call.
            return False
        usage = usage_of(record for trial in sample for record in trial.records.values())
        most = len(self._methods) * self._n
        # The new problem counts at its worst, and the others at the usual, which starts from the worst.
        scale = (most + under_way * (most + self._attempts) / (1 + self._finished)) / len(sample)
        money = math.inf if account.max_cost is None else account.max_cost - account.cost - account.held
        return account.calls + scale * usage.asked <= account.max_calls and scale * usage.worth <= money

    def _play_each_n(self, problem: Problem, moves: Sequence[Move]) -> list[Played] | None:
        made: dict[tuple[str, int], Trial] = {}
        try:
            given = [] if problem.guess is None else [self._runner.trial(Job(problem, None))]
            return [self._play(problem, moves, n + 1, list(given), made) for n in range(self._n)]
        except CappedError:
            return None
        finally:
            self._sampled.set()

    def _play(
        self, problem: Problem, moves: Sequence[Move], n: int, trials: list[Trial], made: dict[tuple[str, int], Trial]
    ) -> Played:
        series = Series(moves, n, trials[0].attempt if trials else None)
        while wave := series.wave(1):
            move, take = wave[0]
            if (move.id, take) not in made:
                made[move.id, take] = self._runner.trial(Job(problem, move, take, series.guess))
                self._sample.append(made[move.id, take])
                self._sampled.set()
            trials.append(made[move.id, take])
            series.add([trials[-1].attempt])
        return Played(trials, series.outcome().winner)
