"""Makes and scores attempts on labelled problems: each once, in rounds, on the record, and within a plan."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dspy

from aupair_dspy import judging
from aupair_dspy.attempt import Draw, Guess, Problem, Program
from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import AuPairError
from aupair_dspy.moves import Move, Resample, shorten
from aupair_dspy.plain import digest, is_data, plain
from aupair_dspy.run.account import Account, CappedError, Usage
from aupair_dspy.run.gate import Tab
from aupair_dspy.run.journal import Record
from aupair_dspy.run.lane import Lane
from aupair_dspy.run.progress import Progress
from aupair_dspy.run.threads import Pool
from aupair_dspy.series import NO_ANSWER, Attempt

_BACKLOG, _LONGEST_BACKLOG = 14, 224
"""Jobs that may wait for a seat, for each thread and in all. An evaluation's long series must all start early."""
_SYNC_EVERY = 1.0


class Job(NamedTuple):
    """An attempt to make. Without a move, it is the guess that came with the problem, which costs no call."""

    problem: Problem
    move: Move | None
    take: int = 0
    guess: Guess | None = None
    program: Program | None = None


@dataclass(frozen=True)
class Trial:
    """An attempt with its true score.

    Attributes:
        inputs: The target predictor's own inputs, if it was called and the attempt was part of mining.
        outputs: Its own outputs, likewise.
        dropped: How many of the move's examples overflowed the context.
        records: The journal's records of the attempt and of its verdict, by key.
    """

    attempt: Attempt
    score: float
    inputs: Mapping[str, Any] | None
    outputs: Mapping[str, Any]
    dropped: int
    records: Mapping[str, Record] = field(default_factory=dict, repr=False, compare=False)


Round = Sequence[Future[Trial | None] | Trial]
"""Jobs that have been started, and the trials of those that were on record."""


def usage_of(records: Iterable[Record]) -> Usage:
    """Return what these attempts and verdicts took, scoring included."""
    return Usage.total(Usage(**record[name]) for record in records for name in ("usage", "scoring") if name in record)


class Runner:
    """Runs jobs, and says how many more the plan allows.

    The plan counts answers, whether they came from the model, a cache or the journal, and never retries. So it takes
    the same course in every run, also when rounds overlap: a round counts by estimate from its `start` until its
    `finish`, however early its answers come.

    Up to `threads` jobs run the program while up to `judges` others are judged, so neither waits for the other.

    Attributes:
        planned_calls: The answers that the plan allows in all.
        planned_cost: What they may be worth, in dollars.
        tracing: Whether trials keep the target predictor's own inputs and outputs.
        ledger: What all distinct attempts and verdicts so far took.
        pool: The threads that run jobs.
        last_error: Why the latest attempt without an answer had none.
    """

    def __init__(
        self, program: Program, domain: Domain, account: Account, progress: Progress, *, threads: int, seed: int
    ) -> None:
        self.program, self.domain, self.account, self.progress = program, domain, account, progress
        self.threads, self.seed = threads, seed
        self.planned_calls, self.planned_cost = 0, math.inf
        self.tracing = False
        self.ledger = Usage()
        self.last_error: Exception | None = None
        self._attempts = 0
        self._each = (float(len(program.predictors)), 0.0)
        self._capped_in: str | None = None
        self._done: dict[str, Future[Record]] = {}
        self._booked: set[str] = set()
        self._unfinished = 0
        self._synced = time.monotonic()
        self.judges = judging.at_once(domain, threads)
        self.pool = Pool(threads + self.judges + min(_BACKLOG * threads, _LONGEST_BACKLOG))
        self._asking, self._judging = Lane(threads), Lane(self.judges)
        self._lock = threading.Lock()

    @property
    def capped(self) -> bool:
        """Whether a hard cap has stopped an attempt."""
        return self._capped_in is not None

    def share(self, part: float = 1.0) -> Callable[[], int]:
        """Set aside a part of what the plan has left. The result says how many more attempts that part allows."""
        asked = self.ledger.asked + part * (self.planned_calls - self.ledger.asked)
        worth = self.ledger.worth + part * (self.planned_cost - self.ledger.worth)

        def left() -> int:
            calls_each, worth_each = self._each
            by_money = (worth - self.ledger.worth) / worth_each if worth_each else math.inf
            attempts = min((asked - self.ledger.asked) / calls_each, by_money) - self._unfinished
            return 0 if self._capped_in == self.progress.phase else max(0, math.ceil(attempts - 0.5))

        return left

    def round(self, jobs: Sequence[Job]) -> list[Trial | None]:
        """Run jobs on the threads. One that a hard cap stopped gives `None`."""
        return self.finish(self.start(jobs))

    def start(self, jobs: Sequence[Job]) -> Round:
        """Queue jobs behind those of earlier rounds."""
        self._unfinished += len(jobs)
        # Threads would only take turns at reading the journal.
        recalled = [self.recall(job) for job in jobs] if self.account.journal.past("attempt") else [None] * len(jobs)
        new = [job for job, trial in zip(jobs, recalled, strict=True) if trial is None]
        futures = iter(self.pool.submit(self._trial_within_caps, new))
        return [trial or next(futures) for trial in recalled]

    def finish(self, started: Round) -> list[Trial | None]:
        """Wait for a round, and enter what it took in the ledger."""
        results = iter(self.pool.results([each for each in started if not isinstance(each, Trial)]))
        trials = [each if isinstance(each, Trial) else next(results) for each in started]
        self._unfinished -= len(started)
        if time.monotonic() > self._synced + _SYNC_EVERY:  # The model's threads stand idle while the disk works.
            self.account.journal.sync()
            self._synced = time.monotonic()
        self.book({key: record for trial in trials if trial for key, record in trial.records.items()})
        return trials

    def book(self, used: Mapping[str, Record]) -> None:
        """Enter records of attempts and verdicts in the ledger, by key, unless they are in it."""
        records = [record for key, record in used.items() if key not in self._booked]
        self._booked.update(used)
        usage = usage_of(records)
        self.ledger = Usage.total([self.ledger, usage])
        if attempts := sum("move" in record for record in records):
            self._attempts += attempts
            # Prompts grow as examples join them, so the last round says more about money than the mean does.
            worth = max(self.ledger.worth / self._attempts, usage.worth / attempts)
            self._each = (max(1.0, self.ledger.asked / self._attempts), worth)

    def trial(self, job: Job) -> Trial:
        """Run one job in this thread, unless it has been run before."""
        if job.move is None:
            prediction, answer = judging.cleaned(self.domain, dspy.Prediction(**job.problem.guess or {}))
            record: Record = {"answer": plain(answer), "verdict": self._judge(job.problem, prediction, answer, "given")}
            return self._trial(job, record, {})
        draw, key = self._draw(job, job.move)
        record = self._once("attempt", key, lambda: self._attempt(draw, key))
        return self._trial(job, record, {key: record})

    def recall(self, job: Job) -> Trial | None:
        """Return a job's trial if an earlier run recorded it. Nothing is run."""
        if job.move is None:
            return None
        _, key = self._draw(job, job.move)
        record = self._recorded("attempt", key)
        return None if record is None else self._trial(job, record, {key: record})

    def _draw(self, job: Job, move: Move) -> tuple[Draw, str]:
        draw = Draw(job.program or self.program, job.problem, move, take=job.take, guess=job.guess, seed=self.seed)
        return draw, draw.id if job.program is None else f"teacher-{draw.id}"

    def _trial(self, job: Job, record: Record, records: dict[str, Record]) -> Trial:
        verdict, score, usage = NO_ANSWER, 0.0, Usage(**record.get("usage", {}))
        if record["verdict"] is not None:
            judged = records[record["verdict"]] = self._once("verdict", record["verdict"], None)
            verdict, score = Verdict(**judged["verdict"]), judged["score"]
            usage = Usage.total([usage, Usage(**judged["usage"])])
        attempt = Attempt(job.move, record["answer"], verdict, record.get("error"), usage)
        inputs, outputs = record.get("inputs"), record.get("outputs", {})
        return Trial(attempt, score, inputs, outputs, record.get("dropped", 0), records)

    def _trial_within_caps(self, job: Job) -> Trial | None:
        try:
            return self.trial(job)
        except CappedError:
            self._capped_in = self.progress.phase
            return None
        except Exception as error:
            error.add_note(f'While working on the example "{shorten(job.problem.text)}".')
            raise

    @contextmanager
    def _seated(self, seats: Lane) -> Iterator[None]:
        """Wait for a seat. Once some job has failed, no program starts, but answers that are paid for are judged."""
        with seats:
            if self.account.closed.is_set() or (self.pool.errors and seats is self._asking):
                raise AuPairError("The run was stopped.")
            try:
                yield
            except CappedError:
                raise
            except BaseException as error:
                self.pool.errors.append(error)  # Before the seat is given to the next job.
                raise

    def _attempt(self, draw: Draw, key: str) -> Record:
        tab = Tab(self.account, key, self.progress.phase)
        with self._seated(self._asking):
            answer = draw.run(tab)
        record: Record = {"phase": tab.phase, "problem": draw.problem.id, "move": draw.move.id, "take": draw.take}
        record |= {"usage": vars(tab.usage), "dropped": answer.dropped, "answer": {}, "verdict": None}
        # Mining under a raised cap may come back for any plain answer.
        if (self.tracing or (draw.move, draw.take) == (Resample(), 0)) and answer.seen is not None:
            record |= {"inputs": draw.inputs(), "outputs": draw.outputs()}
        if answer.prediction is None:
            self.last_error = answer.error
            return record | {"error": type(answer.error).__name__}
        prediction, judged = judging.cleaned(self.domain, answer.prediction)
        return record | {"answer": plain(judged), "verdict": self._judge(draw.problem, prediction, judged, key)}

    def _judge(self, problem: Problem, prediction: dspy.Prediction, answer: Mapping[str, Any], source: str) -> str:
        read = judging.read_by(self.domain, prediction, answer)
        key = digest(problem.id, read if is_data(read) else source)

        def judge() -> Record:
            verifying, scoring = (Tab(self.account, key + part, self.progress.phase) for part in ("v", "s"))
            with self._seated(self._judging):
                verdict = judging.verify(self.domain, problem, prediction, verifying)
                scored = judging.score(self.domain, problem.example or dspy.Example(), prediction, scoring)
            record = {"verdict": vars(verdict), "score": scored.score, "feedback": scored.feedback}
            return record | {"usage": vars(verifying.usage), "scoring": vars(scoring.usage)}

        self._once("verdict", key, judge)
        return key

    def _once(self, kind: str, key: str, work: Callable[[], Record] | None) -> Record:
        """Return a record from this run, from the journal, or else from `work`, which only one thread runs."""
        if (record := self._recorded(kind, key)) is not None:
            return record
        with self._lock:
            known = self._done.get(key)
            future = self._done.setdefault(key, Future())
        if known is not None:
            return future.result()
        try:
            if work is not None:
                record = work()
                self.account.journal.append(kind, key, **record)
            future.set_result(record or {})
        except BaseException as error:
            del self._done[key]
            future.set_exception(error)
        return future.result()

    def _recorded(self, kind: str, key: str) -> Record | None:
        past = self.account.journal.past
        record = past(kind).get(key)
        # An attempt whose verdict's line was deleted runs again, from the recorded replies.
        if kind == "attempt" and record and record["verdict"] and record["verdict"] not in past("verdict"):
            return None
        return record
