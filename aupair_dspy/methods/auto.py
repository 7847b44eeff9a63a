"""The default method: cheap pairs, every kind of move, and a race for each position."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace

from aupair_dspy.methods.brief import Brief
from aupair_dspy.methods.lineup import Lineup
from aupair_dspy.moves import Afresh, Library, Move, Nearest, Pair, Repair
from aupair_dspy.plan import Plan
from aupair_dspy.recipe import GUESS_SHARE, GUESSING, MINING, MINING_SHARE, SELECTION

PATIENCE = 6
"""Tries at one guess before mining gives it up."""
LARGEST_LIBRARY = 5000
"""Solved examples that a portfolio keeps to search."""
_RANDOM_SETS, _SET_SIZE = 4, 3
_NEAREST = ((1, 0), (2, 0), (3, 0), (4, 0), (6, 0), (1, 1), (1, 2), (1, 3), (2, 2), (3, 3))
"""Each a count and a skip. Other examples vary the answer at less cost in accuracy than sampling does."""


class Auto:
    """`recipe="auto"`."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.mine, self.runner = brief, brief.mine, brief.mine.runner
        self._lineup: Lineup | None = None

    def advance(self) -> Plan:
        """Spend what the runner's plan has left, and return the portfolio."""
        brief, mine = self.brief, self.mine
        notes = () if brief.given_pairs else self._mine()
        brief.record_mined()
        if not mine.pairs:
            return brief.resampling(brief.why_no_pairs("below 1"), capped=brief.cut_short())
        self.runner.tracing = False
        self.runner.progress.begin(SELECTION)
        self._lineup = self._lineup or Lineup(brief)
        moves = list(self._moves())
        for move, kind in moves:
            self._lineup.offer(move, kind)
        plan = self._lineup.choose(favourite=next((move for move, kind in moves if kind == "nearest"), None))
        return replace(plan, summary=replace(plan.summary, notes=(*notes, *plan.summary.notes)))

    def _mine(self) -> tuple[str, ...]:
        mine, runner, teacher = self.mine, self.runner, self.brief.teacher
        # Selection can give no more pairs than this a fair trial.
        wanted = len(mine.pairs) + max(2 * self.brief.n, runner.share()() // 16)
        runner.progress.begin(GUESSING)
        guessed = mine.guess(
            mine.problems, runner.share(GUESS_SHARE), lambda: sum(t.score < 1 for t in mine.guesses.values()) >= wanted
        )
        mine.take_stock(guessed, pooled=lambda score: score < 1)
        runner.progress.begin(MINING)
        left = runner.share(MINING_SHARE)
        asked = teacher is not None and mine.ask(teacher, left)
        mine.use_labels()
        enough = 2 * self.brief.n if any(pair.origin != "model" for pair in mine.pairs) else wanted
        mine.search(left, k=1, paper=False, patience=PATIENCE, enough=lambda: len(mine.pairs) >= enough)
        unused = teacher is not None and mine.pairs and not asked
        return ("The teacher was not needed: the labels are complete fixes.",) if unused else ()

    def _moves(self) -> Iterator[tuple[Move, str]]:
        """Yield every move on offer, with the group that it is expected to resemble."""
        mine = self.mine
        fixed = {(example.key, str(example.fix)) for example in mine.solved.values()}
        perfect = [pair for pair in mine.pairs if pair.origin == "label" or (pair.key, str(pair.fix)) in fixed]
        pairs: list[Pair] = perfect if len(perfect) >= 2 * self.brief.n else mine.pairs
        yield Repair(), "feedback"
        for pair in pairs:
            yield Afresh((pair,)), "afresh"
            yield Repair((pair,)), "repair"
        draw = random.Random(self.runner.seed)
        for _ in range(min(_RANDOM_SETS, len(pairs) // _SET_SIZE)):
            yield Afresh(tuple(draw.sample(pairs, _SET_SIZE))), "afresh"
        library = Library(tuple(mine.solved.values())[:LARGEST_LIBRARY])
        for count, skip in _NEAREST:
            if count + skip < len(library.examples):
                # Often only the very nearest example helps. As one kind, the failures of the rest would hide that.
                yield Nearest(library, count, skip), "further" if skip else "nearest"
