"""The portfolio's attempts, each with its pairs and the problems that it settled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from aupair_dspy.attempt.prompt import answer_text
from aupair_dspy.moves import Move, Nearest, Pair, Resample
from aupair_dspy.report.diff import Line, diff
from aupair_dspy.report.folder import Run
from aupair_dspy.report.grid import Grid
from aupair_dspy.summary import Step


@dataclass
class Choice:
    """One attempt of the portfolio, or several in a row that only resample and were not measured.

    Attributes:
        place: The number of the attempt, from 1.
        last: The number of the last attempt that this stands for.
        step: How it did on the validation problems, if it was measured.
        alone: The problems that it settled, and that no other chosen move was seen to get right.
        untried: How many of those some other chosen move was never tried on.
        shared: The other problems that it settled.
        pairs: Its pairs, each with the number of the attempt that shows it first.
    """

    move: Move
    place: int
    last: int
    step: Step | None = None
    alone: list[str] = field(default_factory=list)
    untried: int = 0
    shared: list[str] = field(default_factory=list)
    pairs: list[tuple[Pair, int]] = field(default_factory=list)

    @property
    def library(self) -> int:
        """How many solved examples the move searches."""
        return len(self.move.library.examples) if isinstance(self.move, Nearest) else 0


def choices(run: Run, grid: Grid) -> Iterator[Choice]:
    """Yield the saved portfolio's attempts in order."""
    if run.plan is None:
        return
    moves, steps, shown = run.plan.moves, run.plan.summary.steps, dict[str, int]()
    for index, move in enumerate(moves):
        place, row = index + 1, index - run.unmeasured_opening
        if row >= len(steps) and all(isinstance(later, Resample) for later in moves[index:]):
            yield Choice(move, place, len(moves))
            return
        choice = Choice(move, place, place, pairs=[(pair, shown.setdefault(pair.id, place)) for pair in move.fixed])
        if 0 <= row < len(steps):
            choice.step = steps[row]
            _sort_settled(choice, steps[row].settled, *(grid.alone(row) if row < grid.chosen else (Counter(),) * 2))
        yield choice


def _sort_settled(choice: Choice, settled: Sequence[str], tried: Counter[str], untried: Counter[str]) -> None:
    # Problems may begin with the same words, so titles are counted rather than looked up.
    titles = Counter(settled)
    alone = titles & (tried + untried)
    choice.alone, choice.shared = list(alone.elements()), list((titles - alone).elements())
    choice.untried = (alone - tried).total()


def changes(pair: Pair) -> list[Line]:
    """Return the diff from a pair's guess to its fix. Reasoning is not judged, so a guess has none to compare."""
    judged = {name: pair.fix[name] for name in pair.guess if name in pair.fix}
    fix = judged or {name: value for name, value in pair.fix.items() if name != "reasoning"}
    return diff(answer_text(pair.guess), answer_text(fix))
