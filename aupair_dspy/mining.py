"""Step 1: first guesses, and the pairs of wrong and better answers that grow from them."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aupair_dspy.attempt import Problem, Program
from aupair_dspy.errors import SetupError
from aupair_dspy.moves import Move, Pair, Repair, Resample, Solved
from aupair_dspy.runner import Job, Runner, Trial
from aupair_dspy.selection import WAVE

ROUND = 64
"""The most attempts between two decisions. It does not depend on the threads, so neither does the result."""
FIRST_ROUND = 4
"""Until some attempts have been made, nobody knows what one costs."""
Left = Callable[[], int]
"""Says how many more attempts a phase may make."""


@dataclass(eq=False)
class Wrong:
    """An imperfect answer that waits for a fix."""

    problem: Problem
    trial: Trial
    tries: int = 0
    fixes: list[Mapping[str, Any]] = field(default_factory=list)


class Mine:
    """The pairs and solved examples found so far, and the ways to find more.

    Args:
        problems: The training problems, in a seeded order.
        references: Their labelled answers, by id.

    Attributes:
        guesses: The first guess on each problem that has one, by id. Validation problems may have them too.
        plain: The program's own first answers, which are the guesses unless a problem came with one.
        pool: The answers that wait for a fix.
    """

    def __init__(
        self, runner: Runner, problems: Sequence[Problem], references: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self.runner, self.problems, self.references = runner, problems, references
        self.guesses: dict[str, Trial] = {}
        self.pool: list[Wrong] = []
        self.pairs: list[Pair] = []
        self.solved: dict[str, Solved] = {}
        self.plain: dict[str, Trial] = {}
        self._random = random.Random(runner.seed)

    def guess(
        self, problems: Sequence[Problem], left: Left, enough: Callable[[], bool] = lambda: False
    ) -> list[Problem]:
        """Get first guesses in order until there are `enough` or the budget is spent. Return those newly guessed."""
        runner, guessed = self.runner, list[Problem]()
        waiting = [problem for problem in problems if problem.id not in self.guesses]
        while waiting and not enough() and (size := min(self._room(left), ROUND if self.guesses else FIRST_ROUND)):
            batch, waiting = waiting[:size], waiting[size:]
            # Only a run of the program shows what its predictor is given, so even a given guess may need one.
            run = [p for p in batch if p.guess is None or not runner.program.is_single_call]
            given = [p for p in batch if p.guess is not None]
            trials = runner.round([Job(p, Resample()) for p in run] + [Job(p, None) for p in given])
            self.plain |= {p.id: trial for p, trial in zip(run, trials, strict=False) if trial}
            self.guesses |= {p.id: trial for p, trial in zip(run + given, trials, strict=True) if trial}
            guessed += [problem for problem in batch if problem.id in self.guesses]
            self._require_working(last=False)
        self._require_working(last=True)
        return guessed

    def take_stock(self, problems: Sequence[Problem], *, pooled: Callable[[float], bool]) -> None:
        """Pool the first guesses whose score qualifies, and keep the right ones as solved examples."""
        for problem in problems:
            trial = self.guesses[problem.id]
            if trial.score == 1:
                self._keep_solved(problem, self._shown(trial))
            elif pooled(trial.score) and self._inputs(problem) is not None:
                self.pool.append(Wrong(problem, trial))

    def use_labels(self) -> None:
        """Pair pooled guesses with their labels, which costs no call, and keep every label as a solved example."""
        labels = self._labels()
        for wrong in [wrong for wrong in self.pool if wrong.problem.id in labels]:
            self._keep_pair(wrong, labels[wrong.problem.id], 1.0, "label")
            self.pool.remove(wrong)
        for problem in self.problems:
            own = self.solved.get(problem.id)
            # The model's own right answer is the better example only if it shows more, such as reasoning.
            if problem.id in labels and (own is None or own.fix.keys() <= labels[problem.id].keys()):
                self._keep_solved(problem, labels[problem.id])

    def ask(self, teacher: Program, left: Left, *, labels_first: bool = True) -> bool:
        """Give the teacher one try at each pooled problem, and return whether there was any.

        With `labels_first` it is spared those whose label is a whole fix. One that lacks reasoning is not.
        """
        labels, whole = self._labels() if labels_first else {}, set(self.runner.program.demo_outputs or ())
        pooled = sorted({w.problem.id: w for w in self.pool}.values(), key=lambda w: w.problem.id in labels)
        waiting = [w for w in pooled if w.problem.id not in labels or not whole <= labels[w.problem.id].keys()]
        needed = bool(waiting)
        while waiting and (size := min(self._room(left), ROUND)):
            batch, waiting = waiting[:size], waiting[size:]
            trials = self.runner.round([Job(wrong.problem, Resample(), program=teacher) for wrong in batch])
            for wrong, trial in zip(batch, trials, strict=True):
                self._consider(wrong, trial, "teacher")
        return needed

    def search(self, left: Left, *, k: int, paper: bool, patience: int, enough: Callable[[], bool]) -> None:
        """Ask the model for fixes, showing up to `k` random pairs. An imperfect fix is pooled, so improvements chain.

        Each pooled answer gets `patience` tries. Outside the paper's recipe, every other try resamples, because a weak
        model tends to copy the answer that it is asked to repair.
        """
        while not enough() and (waiting := [wrong for wrong in self.pool if wrong.tries < patience]):
            tries = self._draw_tries(waiting, min(self._room(left), ROUND // 2), patience if paper else 0)
            if not tries:
                return
            jobs = [Job(w.problem, self._next_move(w, k, paper), take, w.trial.attempt.as_guess) for w, take in tries]
            for (wrong, _), job, trial in zip(tries, jobs, self.runner.round(jobs), strict=True):
                wrong.tries += 1
                self._consider(wrong, trial, "model")
                if trial and trial.dropped and job.move:
                    k = min(k, max(1, len(job.move.fixed) - trial.dropped))

    def _room(self, left: Left) -> int:
        """Return the attempts that a phase has left, in whole waves unless the budget is too small to round."""
        return WAVE * round(left() / WAVE) if self.runner.share()() >= 8 * WAVE else left()

    def _draw_tries(self, waiting: Sequence[Wrong], most: int, patience: int) -> list[tuple[Wrong, int]]:
        """Draw pooled answers, each with the number of its try. A pool under a wave gets several, up to `patience`."""
        size = WAVE * (len(waiting) // WAVE) or len(waiting)
        batch = self._random.sample(waiting, min(size, most))
        again = [(w, w.tries + more) for more in range(1, WAVE) for w in batch if w.tries + more < patience]
        return [(wrong, wrong.tries) for wrong in batch] + again[: max(0, min(most, WAVE) - len(batch))]

    def _next_move(self, wrong: Wrong, k: int, paper: bool) -> Move:
        if wrong.tries % 2 and not paper:
            return Resample()
        others = [pair for pair in self.pairs if pair.key != wrong.problem.key]
        return Repair(tuple(self._random.sample(others, min(k, len(others)))), feedback=not paper)

    def _consider(self, wrong: Wrong, trial: Trial | None, origin: str) -> None:
        if trial is None or trial.score <= wrong.trial.score or not (fix := self._shown(trial)):
            return
        if fix in wrong.fixes:
            return
        wrong.fixes.append(fix)
        self._keep_pair(wrong, fix, trial.attempt.verdict.score, origin)
        if trial.score == 1:
            self._keep_solved(wrong.problem, fix)
            self.pool = [other for other in self.pool if other.problem is not wrong.problem]
        elif wrong in self.pool:
            self.pool = [other for other in self.pool if other is not wrong] + [Wrong(wrong.problem, trial)]

    def _shown(self, trial: Trial) -> dict[str, Any]:
        """Return an answer as the student's predictor would give it, with its judged fields cleaned."""
        names, answer = self.runner.program.demo_outputs, trial.attempt.answer
        if names is None:
            return dict(answer)
        return {name: value for name, value in {**trial.outputs, **answer}.items() if name in names}

    def _labels(self) -> dict[str, dict[str, Any]]:
        """Return the labels that can be shown as the predictor's outputs, by problem."""
        names = self._label_names()
        return {
            key: {names[name]: value for name, value in reference.items()}
            for key, reference in self.references.items()
            if reference.keys() <= names.keys()
        }

    def _label_names(self) -> dict[str, str]:
        """Map each judged field to the predictor's output that becomes it, by name or as seen in the first guesses."""
        program = self.runner.program
        judged = self.runner.domain.outputs or program.outputs
        if (own := program.demo_outputs) is None:
            return {name: name for name in judged}
        answered = [trial for trial in self.plain.values() if trial.outputs and trial.attempt.answer]
        renamed = {
            name: output
            for name in judged
            for output in own
            if answered and all(_contains(t.outputs.get(output), t.attempt.answer.get(name)) for t in answered)
        }
        return renamed | {name: name for name in judged if name in own}

    def _inputs(self, problem: Problem) -> Mapping[str, Any] | None:
        """Return what the predictor is given for a problem, if that has been seen or is just the problem."""
        if problem.id in self.plain:
            return self.plain[problem.id].inputs
        return self.runner.program.storable(problem.given) if self.runner.program.is_single_call else None

    def _stored(self, problem: Problem, *answers: Mapping[str, Any]) -> dict[str, Any]:
        inputs = dict(self._inputs(problem) or {})
        shorter = self.runner.domain.condense(problem.inputs, answers)
        inputs |= {name: value for name, value in shorter.items() if name in inputs}
        return {"key": problem.key, "text": problem.text, "inputs": inputs}

    def _keep_pair(self, wrong: Wrong, fix: Mapping[str, Any], fix_score: float, origin: str) -> None:
        guess, verdict = wrong.trial.attempt.answer, wrong.trial.attempt.verdict
        stored = self._stored(wrong.problem, guess, fix)
        scores = (verdict.score, fix_score)
        self.pairs.append(Pair(**stored, fix=fix, guess=guess, feedback=verdict.feedback, scores=scores, origin=origin))
        self.runner.progress.facts["pairs"] = str(len(self.pairs))

    def _keep_solved(self, problem: Problem, fix: Mapping[str, Any]) -> None:
        if fix and self._inputs(problem) is not None:
            self.solved[problem.id] = Solved(**self._stored(problem, fix), fix=fix)

    def _require_working(self, *, last: bool) -> None:
        """Stop before more is spent on a program that crashes, or that never shows its predictor an example."""
        trials, runner = list(self.plain.values()), self.runner
        if not trials:
            return
        if all(trial.inputs is None for trial in trials) and (last or not runner.ledger.asked):
            raise SetupError(
                f"The program never called its predictor {runner.program.target!r} where AuPair could see it. "
                "Name another with predictor=..., or start the program's own threads with contextvars.copy_context()."
            )
        # A model may start with a few unreadable replies by chance, but not with a whole round of them.
        errors = {trial.attempt.error for trial in trials}
        if None not in errors and ("AdapterParseError" not in errors or len(trials) >= ROUND):
            raise SetupError(
                f"The program raised {' or '.join(sorted(map(str, errors)))} on each of its first {len(trials)} "
                "examples. Run it on one example by itself to see why."
            ) from runner.last_error


def _contains(output: Any, answer: Any) -> bool:
    return bool(output == answer or (isinstance(output, str) and isinstance(answer, str) and answer in output))
