"""What a run folder holds, and which of its records belong to its portfolio."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic

from aupair_dspy.errors import StorageError
from aupair_dspy.evaluation import Evaluation
from aupair_dspy.moves import Afresh, Library, Move, Nearest, Repair, Resample
from aupair_dspy.plan import Plan, read_state
from aupair_dspy.report.ledger import Ledger
from aupair_dspy.run import journal
from aupair_dspy.run.journal import EVALUATIONS, JOURNAL, PORTFOLIO, Record

_MOST_NEAREST = 8


@dataclass(frozen=True)
class Evaluated:
    """One evaluation in the folder.

    Attributes:
        file: The name of its journal.
        wrong: The records of the problems that the portfolio answered wrongly.
        current: Whether it is of the moves in `portfolio.json`.
        differs: What is not as in the compile, such as "model" or "endpoint".
    """

    evaluation: Evaluation
    file: str
    ledger: Ledger
    wrong: list[Record]
    current: bool
    differs: tuple[str, ...]

    @property
    def model(self) -> str:
        """The model that answered."""
        return self.ledger.fingerprint["model"]

    @property
    def size(self) -> int:
        """The number of problems."""
        return len(self.evaluation.aupair.scores)


@dataclass(frozen=True)
class Run:
    """A folder's contents.

    Attributes:
        ledger: The compile's journal.
        plan: The saved portfolio, if there is one.
        evaluating: The evaluations' journals, by file name.
    """

    name: str
    ledger: Ledger
    plan: Plan | None
    evaluating: Mapping[str, Ledger]

    @property
    def state(self) -> Literal["finished", "capped", "unfinished", "stale", "unsaved"]:
        """How the compile stands. "stale" has gone on since its portfolio was saved; "unsaved" ended without one."""
        last = max(self.ledger.stages, default=None)
        ended = last in self.ledger.finished
        if self.plan is None:
            return "unsaved" if ended else "unfinished"
        if last is not None:
            saved_at = sum(self.plan.summary.calls.values())
            # An unfinished stage is given up if the cap is lowered again. The portfolio then counts its calls.
            if saved_at < self.ledger.spend.calls or (not ended and saved_at <= self.ledger.stages[last]["calls"]):
                return "stale"
        return "capped" if self.plan.summary.capped else "finished"

    @functools.cached_property
    def evaluations(self) -> list[Evaluated]:
        """Every evaluation, the one that says most about the saved portfolio first. Results play no part in that."""
        reader = pydantic.TypeAdapter(Evaluation)
        moves = self.plan and [move.id for move in self.plan.moves]
        found = [
            Evaluated(
                reader.validate_python(record["evaluation"]),
                file,
                ledger,
                record["problems"],
                current=moves is not None and record.get("moves") == moves,
                differs=_differences(self.ledger.fingerprint, ledger.fingerprint),
            )
            for file, ledger in self.evaluating.items()
            for record in reversed(ledger.evaluations)
        ]
        return sorted(found, key=self._rank)

    @property
    def leading(self) -> Evaluated | None:
        """The evaluation to show first, if the saved portfolio has any."""
        return next((found for found in self.evaluations if found.current), None)

    @functools.cached_property
    def matrix(self) -> Record | None:
        """The measured cells that the saved portfolio was chosen on, or without a portfolio the latest."""
        return next((matrix for matrix in reversed(self.ledger.matrices) if self._chose(matrix)), None)

    @property
    def unmeasured_opening(self) -> int:
        """How many moves come before the summary's steps: the paper's recipe does not measure the first guess."""
        steps = self.plan.summary.steps if self.plan else ()
        return int(self.plan is not None and bool(steps) and steps[0].move != str(self.plan.moves[0]))

    @functools.cached_property
    def mined(self) -> Plan:
        """What mining has found."""
        return Plan() if self.ledger.mined is None else Plan.from_state(self.ledger.mined)

    def title(self, move: str) -> str:
        """Word the move with this id."""
        return self._titles.get(move, "answer or repair after several examples")

    @functools.cached_property
    def _titles(self) -> dict[str, str]:
        library = Library(tuple(self.mined.solved))
        moves: list[Move] = [Resample(), Repair()]
        moves += [Nearest(library, count + 1, skip) for count in range(_MOST_NEAREST) for skip in range(_MOST_NEAREST)]
        for pair in self.mined.candidates:
            moves += [Afresh((pair,)), Repair((pair,)), Repair((pair,), feedback=False)]
        rows = {row["id"]: row["title"] for matrix in self.ledger.matrices for row in matrix["moves"]}
        return {move.id: str(move) for move in moves} | rows

    def _chose(self, matrix: Record) -> bool:
        if self.plan is None:
            return True
        summary = self.plan.summary
        measured = self.plan.moves[self.unmeasured_opening :][: len(summary.steps)]
        same = [row["id"] for row in matrix["moves"][: matrix["chosen"]]] == [move.id for move in measured]
        return same and (not measured or len(matrix["problems"]) == summary.problems)

    def _rank(self, found: Evaluated) -> tuple[int, ...]:
        other_n = self.plan is not None and found.evaluation.aupair.n != self.plan.n
        seen = not found.evaluation.held_out
        return not found.current, seen, "model" in found.differs, len(found.differs), other_n, -found.size


def read_run(folder: Path) -> Run:
    """Read a folder, which a compile or an evaluation may be writing to.

    Raises:
        StorageError: It holds no run, or a file in it cannot be read.
    """
    saved, compiling = folder / PORTFOLIO, folder / JOURNAL
    try:
        evaluating = sorted([*folder.glob(EVALUATIONS), *folder.glob(f"evaluations/*/{EVALUATIONS}")])
        if not compiling.is_file() and not evaluating:
            raise StorageError(f"{folder} holds no run: it has no {JOURNAL}. Give the folder that was the run_dir.")
        # The portfolio is read first, so that the journal has everything that led to it.
        plan = Plan.from_state(read_state(saved)) if saved.exists() else None
        ledger = Ledger(journal.read(compiling) if compiling.is_file() else ())
        ledgers = {path.relative_to(folder).as_posix(): Ledger(journal.read(path)) for path in evaluating}
        return Run(folder.resolve().name, ledger, plan, ledgers)
    except OSError as error:
        raise StorageError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from error


def _differences(compiled: Mapping[str, str], evaluated: Mapping[str, str]) -> tuple[str, ...]:
    changed = tuple(name for name in evaluated if compiled.get(name, evaluated[name]) != evaluated[name])
    if "model" not in changed:
        return changed
    if not compiled["model"].startswith(evaluated["model"] + ", "):
        return ("model",)
    # A teacher is part of the compile's fingerprints, so only the judging can be compared.
    return tuple(name for name in changed if name in ("domain", "metric or verifier"))
