"""A run's folder, reopened with nothing restated but secrets. See docs/commands.md for `run.json`."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dspy
import pydantic

from aupair_dspy.errors import StorageError
from aupair_dspy.evaluation import Evaluation
from aupair_dspy.model import Model
from aupair_dspy.plain import digest, plain
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.recipe import Recipe
from aupair_dspy.report import Report
from aupair_dspy.run.journal import JOURNAL, PORTFOLIO
from aupair_dspy.workflow.batch import Reply, answer_all
from aupair_dspy.workflow.blueprint import Blueprint, Workbench
from aupair_dspy.workflow.study import Spent, Study, spent_in

FORMAT, VERSION = "aupair-run", 1
DESCRIPTION, REPORT = "run.json", "report.html"


@dataclass(frozen=True)
class Compiled:
    """What `compile_run` made.

    Attributes:
        evaluation: `None` if nothing was held out, or the caps did not allow one problem.
        spent: By the compile and the evaluation together, across resumes.
    """

    portfolio: Portfolio
    evaluation: Evaluation | None
    spent: Spent
    portfolio_file: Path
    report_file: Path


def compile_run(bench: Workbench, study: Study, run_dir: str | os.PathLike[str]) -> Compiled:
    """Compile and evaluate into a folder that `SavedRun` can open, going on from what it holds.

    The run is usable from the end of the compile, even if the evaluation is then stopped.
    """
    folder = Path(run_dir).absolute()
    with bench.in_use():
        portfolio = study.compile(folder)
        # Only now is it known that the folder does not hold some other run.
        _describe(folder / DESCRIPTION, bench)
        evaluation = study.evaluate(portfolio)
    return Compiled(
        portfolio, evaluation, spent_in(folder), Path(run_dir, PORTFOLIO), Report(folder).save(Path(run_dir, REPORT))
    )


def _describe(file: Path, bench: Workbench) -> None:
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    state = {"format": FORMAT, "version": VERSION, **plain(bench.blueprint)}
    try:
        draft.write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")
        draft.replace(file)
    except OSError as error:
        raise StorageError(f"{file} cannot be written: {error.strerror}. Mend that, and compile again.") from error


class SavedRun:
    """A folder that `aupair compile` wrote. Opening it imports the modules that it names, so treat it as code.

    Args:
        model: Settings to change, or another model.
        options: Options of the domain to change, such as a database URL with its password.
        columns: Column names to use besides those of the file that it was compiled from.

    Attributes:
        bench: Its program, domain and model. Call the portfolio within `bench.in_use()`.
        portfolio: The compiled program.

    Raises:
        StorageError: The folder holds no finished run, is damaged, or has a newer format.
        SetupError: What it names can no longer be built.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        *,
        model: Model | None = None,
        options: Mapping[str, Any] | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        self.run_dir = Path(run_dir).expanduser().absolute()
        saved = _read(self.run_dir)
        model = saved.model.overridden(model or Model())
        self.bench = Workbench(replace(saved, model=model, columns={**saved.columns, **(columns or {})}), options)
        self.bench.reader.remembered = not columns
        self.portfolio = Portfolio(self.bench.program, self.bench.domain)
        self.portfolio.load(self.run_dir / PORTFOLIO)
        self.portfolio.recipe = Recipe(prices=self.bench.prices)

    def answer(self, problems: Sequence[dspy.Example], deliver: Callable[[Reply], None], **settings: Any) -> None:
        """Do as `answer_all`, for problems from `bench.reader`."""
        if len(problems) > 1:  # Problems already run side by side, and attempts made ahead are often not needed.
            self.portfolio.parallel = 1
        with self.bench.in_use():
            answer_all(self.portfolio, [dict(problem.inputs()) for problem in problems], deliver, **settings)

    def evaluate(
        self, examples: Sequence[dspy.Example], *, skip_bad: bool = False, ray: str | None = None, **settings: Any
    ) -> Evaluation:
        """Do as `Portfolio.evaluate`, with a journal and so a budget of its own for each set of examples and model."""
        # Files are often sorted, and a cap keeps only the first problems.
        shuffled = random.Random(0).sample(examples, len(examples))
        name = digest([self.bench.reader.shown(example) for example in examples])
        self.portfolio.run_dir = self.run_dir / "evaluations" / name[:12]
        self.portfolio.recipe = replace(self.portfolio.recipe, skip_bad_examples=skip_bad, ray=ray)
        with self.bench.in_use():
            return self.portfolio.evaluate(shuffled, **settings)


def _read(run_dir: Path) -> Blueprint:
    file = run_dir / DESCRIPTION
    if not file.is_file():
        if (run_dir / JOURNAL).is_file():
            raise StorageError(
                f"The run in {run_dir} is unfinished, or was made from Python. Run the same `aupair compile` again, "
                "or use Portfolio.load."
            )
        raise StorageError(f"{run_dir} holds no run. Give the folder that was the --out of `aupair compile`.")
    try:
        state = json.loads(file.read_bytes())
        if state["format"] != FORMAT:
            raise KeyError("format")
        if state["version"] == VERSION:
            return pydantic.TypeAdapter(Blueprint).validate_python(state)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise StorageError(f"{file} is damaged. Run the same `aupair compile` again to write it anew.") from error
    raise StorageError(
        f"{file} has format version {state['version']}, and this release reads version {VERSION}. Upgrade aupair-dspy."
    )
