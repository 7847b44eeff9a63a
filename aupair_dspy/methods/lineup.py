"""Fills a portfolio's positions one by one: turns selection's requests into attempts, and its picks into moves."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from aupair_dspy.domain import Verdict, settled
from aupair_dspy.methods.brief import Brief
from aupair_dspy.moves import Afresh, Move, Pair, Resample, shorten
from aupair_dspy.plan import Plan
from aupair_dspy.runner import Job, Round, Trial
from aupair_dspy.selection import RESAMPLE, Arm, Cell, Choice, Option, Position, Race, Table, delivered
from aupair_dspy.selection.proof import CERTAIN, CLEAR, LIKELY, PROMISING
from aupair_dspy.summary import Step, Summary

SET_SIZES = (2, 4, 8)
"""Sizes of the complementary sets that are tried."""
_BEFORE_SETS = 4
_SETS_WEIGHT = 0.15
_FEWEST_PROBLEMS = 12
_CALLS_A_CELL = 2.2
_WIDEST_LOOK, _LOOK_ROUND = 128, 16
"""The most problems in a second look, and how many it takes at a time."""

NO_HELP = "No example did clearly better than resampling, so the portfolio is best-of-n."
DOUBTFUL = "The examples' lead over resampling may be luck, so the portfolio may do no better than best-of-n."
NO_AGREEMENT = (
    "Answers never agree and the verifier cannot tell them apart, so more attempts would buy nothing: the portfolio "
    "makes the best single attempt. To use more, pass verifier=, such as aupair_dspy.Judge()."
)


class Lineup:
    """The moves on offer, and what has been measured of them on the validation problems."""

    def __init__(self, brief: Brief) -> None:
        self.brief, self.runner, self.problems = brief, brief.mine.runner, brief.validation
        self.moves: list[Move] = [Resample()]
        self._offered = {Resample().id: RESAMPLE}
        self._given: dict[int, Trial] = {}
        self._openings: dict[tuple[Arm, int], Trial] = {}
        self._fits = Counter[int]()
        self.table = Table([None] * len(self.problems))
        self._race = Race(self.table, self._measure, self.runner.seed)
        self._size = 0
        self._finished = True

    def offer(self, move: Move, kind: str) -> int:
        """Put a move on offer, and return its number. Moves of one `kind` are expected to do about equally well."""
        if move.id not in self._offered:
            self._offered[move.id] = len(self.moves)
            self.moves.append(move)
            source = move.fixed[0].id if len(move.fixed) == 1 else move.id
            option = Option(kind, source, move.repairs, move.size)
            # The quirks of several examples average out, as do those of examples that change with the problem.
            self.table.options.append(replace(option, individuality=1 / len(move.fixed)) if move.fixed else option)
        return self._offered[move.id]

    def choose(self, favourite: Move | None) -> Plan:
        """Spend what the runner's plan has left, and return the portfolio.

        After the first few positions, complementary examples are tried together as the first attempt. If such a set
        wins, the later positions are chosen again, since they must now complement it.

        Args:
            favourite: The move that is likeliest to help, which gets a second look if the first positions show little.
        """
        n, self._finished = self.brief.n, True
        self._take_problems()
        choices = [self._fill([], n, _SETS_WEIGHT)]
        futile = n > 1 and self._attempts_are_futile()
        n = 1 if futile else n
        while len(choices) < min(n, _BEFORE_SETS):
            choices.append(self._fill(choices, n, _SETS_WEIGHT))
        proof = self._race.proof
        if favourite and n > 1 and proof.lead < LIKELY and proof.is_thin and self._room_to_look():
            opening, picked = choices[0], self._look_again(Arm(self._offered[favourite.id]), n)
        else:
            opening, picked = self._complete(choices, n)
        if proof.lead < LIKELY:
            return Plan([Resample()] * n, n, summary=self._summary([], NO_AGREEMENT if futile else NO_HELP))
        return self._plan(picked, n, opening, futile)

    def _complete(self, choices: list[Choice], n: int) -> tuple[Choice, list[Arm]]:
        """Try sets and fill the later positions, while examples are ahead. Return the first choice and all picks."""
        opening = self._try_sets(choices, n) if self._race.proof.lead > PROMISING else choices[0]
        if opening.arm != choices[0].arm:
            choices = [opening]
        while len(choices) < n and self._race.proof.lead > PROMISING:
            choices.append(self._fill(choices, n, 0.0))
        return opening, [choice.arm for choice in choices]

    def _look_again(self, favourite: Arm, n: int) -> list[Arm]:
        """Try one move as the second attempt on more problems: on a hard task, a few problems hide even a good gain."""
        first, proof = Arm(RESAMPLE), self._race.proof
        while (room := self._room_to_look()) and proof.lead < CERTAIN and (proof.is_thin or proof.lead > PROMISING):
            self._add_problems(min(room, _LOOK_ROUND))
            self._measure([(first, p) for p in range(self._size) if first not in self.table.columns[p]])()
            self._race.put_to_proof(Position(self.table, [first], [Arm(RESAMPLE, 1), favourite], self._size, n - 1))
        self._finished = False
        return [first, favourite]

    def _room_to_look(self) -> int:
        """Return how many more problems a second look may take, at three calls each."""
        return max(0, min(min(len(self.problems), _WIDEST_LOOK) - self._size, self.runner.share()() // 3))

    def _take_problems(self) -> None:
        """Use as many problems as leaves over half of the calls for racing, once each pick has met them all."""
        affordable = int(self.runner.share()() / (_CALLS_A_CELL * max(self.brief.n, 3)))
        self._add_problems(max(_FEWEST_PROBLEMS, affordable))

    def _add_problems(self, count: int) -> None:
        new = range(self._size, min(len(self.problems), self._size + count))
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

    def _fill(self, before: Sequence[Choice], n: int, kept: float) -> Choice:
        """Choose the next position, keeping back the weight `kept` of the budget for the sets."""
        picked = [choice.arm for choice in before]
        arms = self.table.candidates(picked, repairs=bool(picked) or len(self._given) == self._size)
        part = _weight(len(picked), len(picked) + 1) / (_weight(len(picked), n) + kept)
        return self._run(picked, arms, n, part)

    def _run(self, picked: Sequence[Arm], arms: Sequence[Arm], n: int, part: float) -> Choice:
        position = Position(self.table, picked, arms, self._size, n - len(picked))
        choice = self._race.choose(position, self.runner.share(part), None if picked else self.table.first)
        if not picked:
            self.table.open_with(choice.arm)
        self._finished &= choice.finished
        score = fmean(delivered(self.table.attempts(problem, [*picked, choice.arm])) for problem in range(self._size))
        self.runner.progress.facts["validation score"] = f"{score:.0%}"
        return choice

    def _try_sets(self, choices: Sequence[Choice], n: int) -> Choice:
        """Race complementary sets for the first position, against the arm that holds it."""
        first, picked = self.moves[choices[0].arm.move], [choice.arm for choice in choices]
        verdicts = ([cell.verdict for cell in self.table.attempts(p, picked)] for p in range(self._size))
        waiting = sum(not settled(found, n - len(picked)) for found in verdicts)
        part = _SETS_WEIGHT / (_SETS_WEIGHT + _weight(len(picked), n) * min(1.0, 4 * waiting / self._size))
        # The picks show which examples complement each other, unless they are few or follow a move of another sort.
        scouting = len(choices) < 3 or first.size != len(first.fixed) or first.size > 1
        guides = self._scout(part / 2) if scouting else choices
        part /= 2 - part if scouting else 1
        sets = [Arm(move) for move in self._offer_sets(guides)]
        arms = [Arm(RESAMPLE), picked[0], guides[0].arm, *sets]
        # Should a set win, half of what is left goes to measuring the later positions again.
        choice = self._run([], list(dict.fromkeys(arms)), n, part if n == 1 else min(part, 0.5))
        if choice.arm not in sets:  # Examples do not stack, so sets are not worth trying at later positions either.
            self.table.dropped |= {arm.move for arm in sets if arm != guides[0].arm}
        return choice

    def _scout(self, part: float) -> list[Choice]:
        """Find single examples that solve different problems, whatever the verifier would make of them."""
        left, found = self.runner.share(part), list[Choice]()
        size = min(self._size, max(_FEWEST_PROBLEMS, left() // 8))
        while not found or (found[-1].arm.move != RESAMPLE and len(found) < max(SET_SIZES) and left() > 0):
            picked = [choice.arm for choice in found]
            arms = self.table.candidates(picked, repairs=False)
            singles = [arm for arm in arms if len(self.moves[arm.move].fixed) == 1 and not arm.take]
            share = self.runner.share(left() / 3 / max(1, self.runner.share()()))
            found.append(self._race.choose(Position(self.table, picked, [arms[0], *singles], size, 0), share))
        return found

    def _measure(self, cells: Sequence[tuple[Arm, int]]) -> Callable[[], int]:
        jobs = {}
        for arm, place in cells[: self.runner.share()()]:
            move, first = self.moves[arm.move], self._given.get(place) or self._openings.get((self.table.first, place))
            if first or not move.repairs:
                jobs[arm, place] = Job(self.problems[place], move, arm.take, first.attempt.as_guess if first else None)
        started = self.runner.start(list(jobs.values()))
        return lambda: self._enter(list(jobs), started)

    def _enter(self, cells: Sequence[tuple[Arm, int]], started: Round) -> int:
        trials = {cell: trial for cell, trial in zip(cells, self.runner.finish(started), strict=True) if trial}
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

    def _offer_sets(self, choices: Sequence[Choice]) -> list[int]:
        """Offer the picks' examples together, topped up with the runners-up of the positions in turn."""
        rankings = [[choice.arm, *choice.ranking] for choice in choices]
        singles = [[m.fixed[0] for arm in arms if len((m := self.moves[arm.move]).fixed) == 1] for arms in rankings]
        firsts = [found[0] for found in singles if found]
        rest = [pair for row in itertools.zip_longest(*singles[::-1]) for pair in row if pair]
        pairs: list[Pair] = list({pair.key: pair for pair in firsts + rest}.values())
        return [self.offer(Afresh(tuple(pairs[:size])), "complementary") for size in SET_SIZES if pairs[size - 1 :]]

    def _plan(self, picked: Sequence[Arm], n: int, opening: Choice, futile: bool) -> Plan:
        moves = [self.moves[arm.move] for arm in picked]
        helped = any(arm.move != RESAMPLE for arm in picked)
        fixed = [self.moves[arm.move] for arm in opening.ranking if arm in opening.earned]
        few_shot = next((list(move.fixed) for move in fixed if move.fixed and not move.repairs), [])
        doubt = DOUBTFUL if self._race.proof.lead < CLEAR else None
        note = NO_AGREEMENT if futile else doubt if helped else NO_HELP
        return Plan(moves + [Resample()] * (n - len(moves)), n, few_shot=few_shot, summary=self._summary(picked, note))

    def _summary(self, picked: Sequence[Arm], note: str | None) -> Summary:
        self._record(picked)
        return Summary(self._steps(picked), self._size, (note,) if note else (), capped=not self._finished)

    def _steps(self, picked: Sequence[Arm]) -> tuple[Step, ...]:
        scores = [
            [delivered(self.table.attempts(problem, picked[:count])) for problem in range(self._size)]
            for count in range(len(picked) + 1)
        ]
        steps = []
        for arm, (before, after) in zip(picked, itertools.pairwise(scores), strict=True):
            newly = [shorten(self.problems[p].text) for p in range(self._size) if before[p] < 1 == after[p]]
            steps.append(Step(str(self.moves[arm.move]), fmean(after) - fmean(before), tuple(newly), fmean(after)))
        return tuple(steps)

    def _record(self, picked: Sequence[Arm]) -> None:
        columns = self.table.columns[: self._size]
        arms = list(dict.fromkeys([*picked, *(arm for column in columns for arm in column)]))
        row = {arm: place for place, arm in enumerate(arms)}
        cells = [(row[arm], place, cell.score) for place, column in enumerate(columns) for arm, cell in column.items()]
        self.brief.record_matrix(
            [self.moves[arm.move] for arm in arms], self.problems[: self._size], cells, len(picked)
        )


def _weight(start: int, stop: int) -> float:
    """Return these positions' claim on the budget. Early ones matter most, and their cells serve later ones too."""
    return sum(1 / math.sqrt(place + 2) for place in range(start, stop))


def _cell(trial: Trial) -> Cell:
    verdict = trial.attempt.standing
    return Cell(Verdict(verdict.score, "", verdict.accepted, verdict.vote), trial.score)
