"""The arguments of a compile, checked and made ready before any call."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy import session
from aupair_dspy.attempt import Program
from aupair_dspy.checks import check_examples, listed
from aupair_dspy.errors import DataError, SetupError, StorageError
from aupair_dspy.metric import MetricDomain
from aupair_dspy.moves import Pair
from aupair_dspy.plain import digest
from aupair_dspy.plan import Plan, read_state
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.recipe import Recipe
from aupair_dspy.run import journal

Teacher = dspy.Module | dspy.BaseLM | None
Pairs = Portfolio | str | os.PathLike[str] | Sequence[Pair] | None


class Task:
    """What there is to compile.

    Attributes:
        portfolio: The portfolio to fill, with its own copy of the student.
        train: The training problems.
        validation: The problems to select on, which may be the same.
        references: The labelled answers of the training problems, by id.
        earlier: Pairs and solved examples to use in place of mining.
    """

    def __init__(
        self,
        portfolio: Portfolio,
        trainset: Iterable[dspy.Example] | None,
        valset: Iterable[dspy.Example] | None,
        teacher: Teacher,
        pairs: Pairs,
        *,
        recipe: Recipe,
        threads: int,
    ) -> None:
        self.portfolio, self.earlier = portfolio, None if pairs is None else _earlier(pairs)
        sets = {} if valset is None else {"valset": listed(valset, "valset")}
        if trainset is not None or self.earlier is None or valset is None:
            sets = {"trainset": listed(portfolio.domain.examples if trainset is None else trainset, "trainset"), **sets}
        if isinstance(portfolio.domain, MetricDomain):
            # The labelled outputs are the judged ones, so that a free-text explanation does not split the vote.
            portfolio.domain = copy.copy(portfolio.domain)
            portfolio.plan.outputs = _labelled(portfolio.outputs, [e for found in sets.values() for e in found])
        self.domain, self.program = portfolio.domain, portfolio.aimed()
        self.teacher = None if teacher is None else self._teacher(teacher)
        self.programs = [self.program] if self.teacher is None else [self.program, self.teacher]
        for program in self.programs:
            program.models()
        if self.earlier is not None:
            self.program.require_fits(self.earlier.candidates)
        checked = list(
            check_examples(self.program, self.domain, sets, skip_bad=recipe.skip_bad_examples, threads=threads).values()
        )
        self.train, self.validation, self.references = checked[0].problems, checked[-1].problems, checked[0].references
        if self.teacher is not None:
            try:
                self.teacher.taken_from(self.train[0].inputs)
            except DataError as error:
                raise SetupError(f"The teacher cannot run on these examples. {error}") from None

    def header(self, n: int, seed: int, recipe: Recipe) -> dict[str, Any]:
        """Fingerprint what a journal of this compile depends on."""
        return session.describe(self.programs, self.domain) | {
            "data set": digest([p.id for p in self.train], [p.id for p in self.validation]),
            "n, seed or recipe": digest(n, seed, recipe.method, recipe.k, recipe.tolerance),
            "source of pairs": digest(self.earlier and [pair.id for pair in self.earlier.candidates]),
        }

    def _teacher(self, teacher: dspy.Module | dspy.BaseLM) -> Program:
        if isinstance(teacher, dspy.BaseLM):
            program = Program(self.program.module)
            program.module.set_lm(teacher)
        elif isinstance(teacher, dspy.Module):
            program = Program(teacher)
        else:
            raise SetupError(f"The teacher is {teacher!r}. Pass a dspy.Module or a dspy.LM.")
        # A teacher is shown nothing; its target only says whose reasoning goes into a fix.
        names = list(program.predictors)
        program.target = self.program.target if self.program.target in names else next(reversed(names), None)
        return program


def _labelled(outputs: Sequence[str], examples: Sequence[Any]) -> tuple[str, ...]:
    return tuple(name for name in outputs if any(isinstance(e, dspy.Example) and name in e for e in examples))


def _earlier(pairs: Pairs) -> Plan:
    if isinstance(pairs, Portfolio):
        plan = Plan(candidates=pairs.candidates or pairs.pairs, solved=pairs.plan.solved)
    elif isinstance(pairs, str | os.PathLike):
        plan = Plan.from_state(_saved_state(Path(pairs).expanduser()))
    elif isinstance(pairs, list | tuple) and all(isinstance(pair, Pair) for pair in pairs):
        plan = Plan(candidates=list(pairs), solved=list(pairs))
    else:
        raise SetupError("pairs= takes a portfolio, its saved file, its run_dir or a list of pairs.")
    if not plan.candidates:
        raise SetupError("pairs= holds no pairs. Leave it out to mine some.")
    return plan


def _saved_state(path: Path) -> Any:
    if not path.is_dir():
        return read_state(path)
    file = path / journal.JOURNAL
    mined = [record["state"] for record in journal.read(file) if record["type"] == "mined"] if file.is_file() else []
    if not mined:
        raise StorageError(
            f"{path} holds no run that got as far as mining. Give another run_dir, or a saved portfolio."
        )
    return mined[-1]
