"""Going on from a run that took another course: what it paid for counts as spent, and is used wherever it fits."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from aupair_dspy.methods.auto import Auto
from aupair_dspy.methods.brief import Brief
from aupair_dspy.methods.lineup import Lineup
from aupair_dspy.methods.paper import Paper
from aupair_dspy.mining import ROUND, Mine
from aupair_dspy.moves import Resample
from aupair_dspy.plan import Plan
from aupair_dspy.recipe import SELECTION
from aupair_dspy.run.journal import Record
from aupair_dspy.runner import Job
from aupair_dspy.selection import Arm, Choice, Position, Race
from aupair_dspy.selection.race import WAVE

_LOOKS = 32
"""How often the leaders are worked out while inherited cells are taken in."""


def take_over(brief: Brief, heritage: Record) -> Auto | Paper:
    """Return the method for the stage that takes over. If the run got as far as pairs, they replace mining.

    Args:
        heritage: How many of the journal's `attempts` were that run's, and the id of its last `mined` record.
    """
    runner = brief.mine.runner
    past = runner.account.journal.past
    attempts = dict(itertools.islice(past("attempt").items(), heritage["attempts"]))
    verdicts = {key: past("verdict")[key] for a in attempts.values() if (key := a["verdict"]) in past("verdict")}
    runner.book(attempts | verdicts)
    record = past("mined").get(heritage["mined"])
    if not brief.given_pairs and record and (mined := Plan.from_state(record["state"])).candidates:
        _restock(brief.mine, mined, {a["problem"] for a in attempts.values() if a["phase"] != SELECTION})
        brief = replace(brief, given_pairs=True)
    paid = {key: attempt for key, attempt in attempts.items() if attempt["phase"] == SELECTION}
    return _Paper(brief, paid) if brief.recipe.method == "paper" else _Auto(brief, paid)


def _restock(mine: Mine, mined: Plan, tried: set[str]) -> None:
    # These guesses cost nothing. Having them keeps later mining from finding the same pairs again.
    paired = {pair.key for pair in mined.candidates}
    mine.guess([p for p in mine.problems if p.id in tried or (p.guess is not None and p.key in paired)], lambda: ROUND)
    ids: dict[str, deque[str]] = defaultdict(deque)
    for problem in mine.problems:
        ids[problem.key].append(problem.id)
    mine.pairs = list(mined.candidates)
    mine.solved = {ids[e.key].popleft() if ids[e.key] else e.id: e for e in mined.solved}


class _Paper(Paper):
    def __init__(self, brief: Brief, paid: dict[str, Record]) -> None:
        super().__init__(brief)
        plain = Resample().id
        self._cells = sum(attempt["move"] != plain for attempt in paid.values())


class _Auto(Auto):
    def __init__(self, brief: Brief, paid: dict[str, Record]) -> None:
        super().__init__(brief)
        self._lineup = _Lineup(brief, paid)


class _Lineup(Lineup):
    """Works on the problems that the earlier run used, and starts each race from the cells that it measured."""

    def __init__(self, brief: Brief, paid: dict[str, Record]) -> None:
        super().__init__(brief)
        places = {problem.id: place for place, problem in enumerate(self.problems)}
        self._paid = {key: (a["move"], a["take"], places[a["problem"]]) for key, a in paid.items()}
        self._race = _Race(self)

    def _take_problems(self) -> None:
        super()._take_problems()
        used = max((place + 1 for _, _, place in self._paid.values()), default=0)
        self._add_problems(max(0, used - self._size))

    def paid_jobs(self, position: Position) -> dict[tuple[Arm, int], Job]:
        """Return the position's cells that are on record and not yet in the table, in the order they were made."""
        jobs, arms, places = {}, set(position.arms), set(position.open)
        for key, (move, take, place) in self._paid.items():
            arm = Arm(self._offered.get(move, -1), take)
            if arm in arms and place in places and arm not in self.table.columns[place]:
                first = self._given.get(place) or self._openings.get((self.table.first, place))
                job = Job(self.problems[place], self.moves[arm.move], take, first.attempt.as_guess if first else None)
                # A repair fits only if it worked on the same first attempt.
                if (trial := self.runner.recall(job)) and key in trial.records:
                    jobs[arm, place] = job
        return jobs

    def take_in(self, jobs: dict[tuple[Arm, int], Job]) -> None:
        """Put cells that are on record in the table, whatever the plan has left."""
        self._enter(list(jobs), self.runner.start(list(jobs.values())))


class _Race(Race):
    def __init__(self, lineup: _Lineup) -> None:
        super().__init__(lineup.table, lineup._measure, lineup.runner.seed)
        self._lineup = lineup

    def choose(self, position: Position, left: Callable[[], int], incumbent: Arm | None = None) -> Choice:
        # A few at a time, as if they had been asked for, so that the leaders' later cells count as proof.
        jobs = self._lineup.paid_jobs(position)
        cells, size = list(jobs), max(WAVE, len(jobs) // _LOOKS)
        for start in range(0, len(cells), size):
            some = cells[start : start + size]
            self._fresh += self._of_leaders(position, some)
            self._lineup.take_in({cell: jobs[cell] for cell in some})
            position.refresh({problem for _, problem in some})
        return super().choose(position, left, incumbent)
