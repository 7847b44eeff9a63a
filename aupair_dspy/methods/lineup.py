"""Fills a portfolio's positions one by one: turns selection's requests into attempts, and its picks into moves."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from aupair_dspy.domain import Verdict
from aupair_dspy.methods.brief import Brief
from aupair_dspy.moves import Afresh, Move, Pair, Resample, shorten
from aupair_dspy.plan import Plan
from aupair_dspy.runner import Job, Trial
from aupair_dspy.selection import RESAMPLE, Arm, Cell, Choice, Option, Position, Race, Table, delivered
from aupair_dspy.summary import Step, Summary

SET_SIZES = (2, 4, 8)
"""Sizes of the complementary sets that are tried."""
_SETS_WEIGHT = 0.25
_FEWEST_PROBLEMS = 12

NO_HELP = "No example did clearly better than resampling, so the portfolio is best-of-n."
NO_AGREEMENT = (
    "Answers never agree and the verifier cannot tell them apart, so more attempts would buy nothing: the portfolio "
    "makes the best single attempt. To use more, pass verifier=, such as aupair_dspy.Judge()."
)


class Lineup:
    """The moves on offer, and what has been measured of them on the validation problems."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.runner, self.problems = brief, brief.mine.runner, brief.validation
        self.moves: list[Move] = [Resample()]
        self._offered = {Resample().id}
        self._given: dict[int, Trial] = {}
        self._openings: dict[tuple[Arm, int], Trial] = {}
        self._fits = Counter[int]()
        self.table = Table([None] * len(self.problems))
        self._race = Race(self.table, self._measure, self.runner.seed)
        self._size = 0
        self._finished = True

    def offer(self, move: Move, kind: str) -> None:
        """Put a move on offer. Moves of one `kind` are expected to do about equally well."""
        if move.id not in self._offered:
            self._offered.add(move.id)
            self.moves.append(move)
            self.table.options.append(Option(kind, move.fixed[0].id if len(move.fixed) == 1 else move.id, move.repairs))

    def choose(self) -> Plan:
        """Spend what the runner's plan has left, and return the portfolio.

        After the first few positions, their examples are tried together as the first attempt. If such a set wins, the
        later positions are chosen again, since they must now complement it.
        """
        n, self._finished = self.brief.n, True
        self._take_problems()
        choices = [self._race_for([], n, self._weights(0, n, sets=True), self.table.first)]
        futile = n > 1 and self._attempts_are_futile()
        n = 1 if futile else n
        while len(choices) < max(3, min(n, 4)):
            choices.append(self._race_for(choices, n, self._weights(len(choices), n, sets=True)))
        if self._race.proven:
            self._offer_sets(choices)
        opening = self._race_for([], n, self._weights(len(choices), n, sets=None), choices[0].arm, finalists=True)
        choices = choices[:n] if opening.arm == choices[0].arm else [opening]
        while len(choices) < n and self._race.proven:
            choices.append(self._race_for(choices, n, self._weights(len(choices), n, sets=False)))
        return self._plan([choice.arm for choice in choices], n, opening, futile)

    def _weights(self, place: int, n: int, *, sets: bool | None) -> float:
        """Return a race's part of what is left. Early positions matter most, and their cells serve later ones too."""
        depth = max(n, 3) if sets else n
        later = sum((t + 2) ** -0.5 for t in range(place, depth))
        if sets is None:  # If a set wins, every later position has to be measured again.
            return _SETS_WEIGHT / (_SETS_WEIGHT + later) if n == 1 or later else 0.5
        return float((place + 2) ** -0.5 / (later + (2 * _SETS_WEIGHT if n <= 4 else _SETS_WEIGHT) * sets))

    def _take_problems(self) -> None:
        """Use as many problems as leaves about half of the calls for racing, once each pick has met them all."""
        affordable = self.runner.share()() * 2 // (3 * max(self.brief.n, 3))
        new = range(self._size, min(len(self.problems), self._size + max(_FEWEST_PROBLEMS, affordable)))
        self._size = new.stop
        guessed = [place for place in new if self.problems[place].guess is not None]
        for place, trial in zip(
            guessed, self.runner.round([Job(self.problems[p], None) for p in guessed]), strict=True
        ):
            if trial is not None:
                self._given[place], self.table.given[place] = trial, _cell(trial)
        for place, problem in enumerate(self.problems):
            if (trial := self.brief.mine.plain.get(problem.id)) is not None:
                self._keep(Arm(RESAMPLE), place, trial)

    def _race_for(
        self, before: Sequence[Choice], n: int, part: float, incumbent: Arm | None = None, *, finalists: bool = False
    ) -> Choice:
        picked = [choice.arm for choice in before]
        repairs = len(picked) < n and (bool(picked) or len(self._given) == self._size)
        arms = self.table.candidates(picked, repairs=repairs)
        if finalists:
            arms = [
                a
                for a in arms
                if a in (arms[0], incumbent)
                or self.table.options[a.move].kind == "complementary"
                or any(a in column for column in self.table.columns[: self._size])
            ]
        position = Position(self.table, picked, arms, self._size, n - len(picked))
        choice = self._race.choose(position, self.runner.share(part), incumbent)
        if not picked:
            self.table.open_with(choice.arm)
        self._finished &= choice.finished
        score = fmean(delivered(self.table.attempts(p, [*picked, choice.arm][:n])) for p in range(self._size))
        self.runner.progress.facts["validation score"] = f"{score:.0%}"
        return choice

    def _measure(self, cells: Sequence[tuple[Arm, int]]) -> int:
        jobs = {}
        for arm, place in cells[: self.runner.share()()]:
            move, first = self.moves[arm.move], self._given.get(place) or self._openings.get((self.table.first, place))
            if first or not move.repairs:
                jobs[arm, place] = Job(self.problems[place], move, arm.take, first.attempt.as_guess if first else None)
        trials = {
            cell: trial for cell, trial in zip(jobs, self.runner.round(list(jobs.values())), strict=True) if trial
        }
        for (arm, place), trial in trials.items():
            self._keep(arm, place, trial)
            self._fits[arm.move] += -1 if trial.dropped else 1
        # One long problem must not condemn an example, so a move goes only if it overflows more often than it fits.
        self.table.dropped |= {arm.move for arm, _ in trials if self._fits[arm.move] < 0}
        return len(trials)

    def _keep(self, arm: Arm, place: int, trial: Trial) -> None:
        self.table.columns[place][arm] = _cell(trial)
        if arm.take == 0 and not self.moves[arm.move].repairs:
            self._openings[arm, place] = trial

    def _attempts_are_futile(self) -> bool:
        """Whether the winner rule has had nothing to go by, so that the first attempt would always win."""
        compared = telling = 0
        for given, column in zip(self.table.given, self.table.columns, strict=True):
            verdicts = [cell.verdict for cell in (given, *column.values()) if cell and cell.verdict.score > 0]
            if any(verdict.accepted or verdict.vote is None for verdict in verdicts):
                return False
            for one, other in itertools.pairwise(verdicts):
                compared += 1
                telling += one.score != other.score or one.vote == other.vote
        return compared >= _FEWEST_PROBLEMS and telling < 0.02 * compared

    def _offer_sets(self, choices: Sequence[Choice]) -> None:
        """Offer the picks' examples together, topped up with the runners-up of the positions in turn."""
        rankings = [[choice.arm, *choice.ranking] for choice in choices]
        singles = [[m.fixed[0] for arm in arms if len((m := self.moves[arm.move]).fixed) == 1] for arms in rankings]
        firsts = [found[0] for found in singles if found]
        rest = [pair for row in itertools.zip_longest(*singles[::-1]) for pair in row if pair]
        pairs: list[Pair] = list({pair.key: pair for pair in firsts + rest}.values())
        for size in SET_SIZES:
            if len(pairs) >= size:
                self.offer(Afresh(tuple(pairs[:size])), "complementary")

    def _plan(self, picked: Sequence[Arm], n: int, opening: Choice, futile: bool) -> Plan:
        moves = [self.moves[arm.move] for arm in picked]
        helped = any(arm.move != RESAMPLE for arm in picked)
        fixed = [self.moves[arm.move] for arm in opening.ranking if arm in opening.earned]
        few_shot = next((list(move.fixed) for move in fixed if move.fixed and not move.repairs), [])
        self._record(picked)
        notes = (NO_AGREEMENT,) if futile else () if helped else (NO_HELP,)
        summary = Summary(self._steps(picked), self._size, notes, capped=not self._finished)
        return Plan(moves + [Resample()] * (n - len(moves)), n, few_shot=few_shot, summary=summary)

    def _steps(self, picked: Sequence[Arm]) -> tuple[Step, ...]:
        scores = [
            [delivered(self.table.attempts(problem, picked[:count])) for problem in range(self._size)]
            for count in range(len(picked) + 1)
        ]
        steps = []
        for arm, (before, after) in zip(picked, itertools.pairwise(scores), strict=True):
            settled = [shorten(self.problems[p].text) for p in range(self._size) if before[p] < 1 == after[p]]
            steps.append(Step(str(self.moves[arm.move]), fmean(after) - fmean(before), tuple(settled), fmean(after)))
        return tuple(steps)

    def _record(self, picked: Sequence[Arm]) -> None:
        columns = self.table.columns[: self._size]
        arms = list(dict.fromkeys([*picked, *(arm for column in columns for arm in column)]))
        row = {arm: place for place, arm in enumerate(arms)}
        cells = [(row[arm], place, cell.score) for place, column in enumerate(columns) for arm, cell in column.items()]
        self.brief.record_matrix(
            [self.moves[arm.move] for arm in arms], self.problems[: self._size], cells, len(picked)
        )


def _cell(trial: Trial) -> Cell:
    verdict = trial.attempt.standing
    return Cell(Verdict(verdict.score, "", verdict.accepted, verdict.vote), trial.score)
