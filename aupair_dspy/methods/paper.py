"""The published method: mine chained fixes, fill the whole matrix, extract greedily."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence

import numpy as np

from aupair_dspy.attempt import Problem
from aupair_dspy.methods.brief import Brief
from aupair_dspy.moves import Move, Pair, Repair, Resample, shorten
from aupair_dspy.plan import Plan
from aupair_dspy.recipe import GUESSING, MINING, MINING_SHARE, SELECTION
from aupair_dspy.runner import Job
from aupair_dspy.selection import extract
from aupair_dspy.summary import Step, Summary

PATIENCE = 32
"""Tries at one guess, so that a generous cap is not spent on guesses that the model cannot fix."""


class Paper:
    """`recipe="paper"`."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.mine, self.runner = brief, brief.mine, brief.mine.runner
        self._pairs: list[Pair] = []
        self._cells = 0

    def advance(self) -> Plan:
        """Spend what the runner's plan has left, and return the portfolio."""
        brief, mine = self.brief, self.mine
        if not brief.given_pairs:
            self._mine()
        brief.record_mined()
        new = [pair for pair in mine.pairs if pair not in self._pairs]
        self._pairs += random.Random(self.runner.seed).sample(new, len(new))
        if not self._pairs:
            return brief.resampling(brief.why_no_pairs("between 0 and 1"), capped=brief.cut_short())
        pairs, problems, whole = self._subset()
        picks = self._extract(pairs, problems)
        if not picks:
            note = "No pair improved a validation problem, so the portfolio resamples."
            return brief.resampling(note, capped=not whole)
        moves: list[Move] = [Repair((pair,), feedback=False) for pair, _ in picks]
        if any(problem.guess is None for problem in brief.validation):
            moves.insert(0, Resample())
        summary = Summary(tuple(step for _, step in picks), len(problems), capped=not whole)
        return Plan(moves, min(brief.n, len(moves)), few_shot=[picks[0][0]], summary=summary)

    def _mine(self) -> None:
        mine, left = self.mine, self.runner.share(MINING_SHARE)
        self.runner.progress.begin(GUESSING)
        guessed = mine.guess(mine.problems, self.runner.share(MINING_SHARE / 2))
        mine.take_stock(guessed, pooled=lambda score: 0 < score < 1)
        self.runner.progress.begin(MINING)
        if self.brief.teacher is not None:
            mine.ask(self.brief.teacher, left, labels_first=False)
        mine.search(left, k=self.brief.recipe.k, paper=True, patience=PATIENCE, enough=lambda: False)

    def _subset(self) -> tuple[list[Pair], list[Problem], bool]:
        """Return the largest, squarest block of pairs and broken guesses that fits, and whether that is all of them."""
        mine, validation = self.mine, self.brief.validation
        self.runner.progress.begin(SELECTION)
        left = self.runner.share()

        def broken() -> list[Problem]:
            return [p for p in validation if p.id in mine.guesses and mine.guesses[p.id].score < 1]

        def width() -> int:
            cells = left() + self._cells
            return max(math.isqrt(cells), cells // len(self._pairs))

        mine.guess(validation, self.runner.share(0.5), lambda: len(broken()) >= width())
        problems = broken()[: width()]
        pairs = self._pairs[: (left() + self._cells) // max(1, len(problems))]
        self._cells = len(pairs) * len(problems)
        all_guessed = all(problem.id in mine.guesses for problem in validation)
        return pairs, problems, all_guessed and self._cells == len(self._pairs) * len(broken())

    def _extract(self, pairs: Sequence[Pair], problems: Sequence[Problem]) -> list[tuple[Pair, Step]]:
        self.runner.tracing = False
        cells = [
            (i, j) for i, pair in enumerate(pairs) for j, problem in enumerate(problems) if pair.key != problem.key
        ]
        moves = [Repair((pair,), feedback=False) for pair in pairs]
        guesses = [self.mine.guesses[problem.id].attempt.as_guess for problem in problems]
        matrix = np.zeros((len(pairs), len(problems)))
        trials = self.runner.round([Job(problems[j], moves[i], 0, guesses[j]) for i, j in cells])
        for cell, trial in zip(cells, trials, strict=True):
            matrix[cell] = trial.score if trial and not trial.dropped else 0.0
        picks, best = dict(extract(matrix, self.brief.recipe.tolerance)), np.zeros(len(problems))
        order = [*picks, *(row for row in range(len(pairs)) if row not in picks)]
        place = {row: place for place, row in enumerate(order)}
        scores = [(place[i], j, trial.score) for (i, j), trial in zip(cells, trials, strict=True) if trial]
        self.brief.record_matrix([moves[row] for row in order], problems, scores, len(picks))
        steps = []
        for row, gain in picks.items():
            settled = tuple(shorten(problems[j].text) for j in np.flatnonzero((matrix[row] == 1) & (best < 1)).tolist())
            best = np.maximum(best, matrix[row])
            steps.append((pairs[row], Step(str(moves[row]), gain, settled, float(best.mean()))))
        return steps
