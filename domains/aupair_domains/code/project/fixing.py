"""From a file and its failing tests to a verified patch."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import StorageError
from aupair_dspy.plan import read_state
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.recipe import Recipe
from aupair_dspy.run.prices import Prices
from aupair_dspy.series import Outcome

from ..domain import CodeRepair
from .bug import Bug
from .patch import Patch
from .snapshot import git
from .splice import find_answer
from .workshop import PathLike

logger = logging.getLogger(__name__)

MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg", "tox.ini", "pytest.ini")


@dataclass(frozen=True)
class RepairResult:
    """What came of `repair`.

    Attributes:
        patch: The fix, or `None` if no attempt passed.
        feedback: What the tests said of the best attempt.
        failing: The tests that had to be mended.
        unrelated: Tests that were asked for, fail for a reason outside the file, and still do.
        outcome: The attempts, and the calls and money that they took.
    """

    patch: Patch | None
    feedback: str
    failing: tuple[str, ...]
    unrelated: tuple[str, ...]
    outcome: Outcome


def repair(
    file: PathLike,
    tests: PathLike | Sequence[PathLike] = (),
    *,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    test_command: str | Sequence[str] | None = None,
    timeout: float = 10.0,
    function: str | None = None,
    portfolio: Portfolio | PathLike | None = None,
    n: int | None = None,
    prices: Prices | None = None,
) -> RepairResult:
    """Ask the configured model for a fix to `file` that makes `tests` pass and breaks no other. Nothing is written.

    Args:
        file: The file that holds the bug.
        tests: Test files, folders or pytest ids; by default all. Like `file`, they are looked for in `repo` if that is
            given, and else from the current folder.
        repo: The project's top folder; by default the nearest above the file and the tests that looks like one.
        python: As in `CodeRepair`, like `test_command` and `timeout`.
        function: The function, method or class to show the model. By default the tests' run decides.
        portfolio: A compiled portfolio, its saved file, or its run folder.
        n: The most attempts; by default the portfolio's, or 8.
        prices: As in `Recipe`, for the cost of a model that litellm has no price for.

    Raises:
        DataError: A path is wrong, or no test fails because of the file. No model has been called.
        SetupError: The tests cannot be run, or no model is configured.
        StorageError: The portfolio cannot be used.
    """
    named = [tests] if isinstance(tests, str | os.PathLike) else list(tests)
    path, *selected = (_absolute(one, repo) for one in (file, *named))
    root = _root(Path(path), [Path(test.partition("::")[0]) for test in selected]) if repo is None else repo
    domain = CodeRepair(repo=root, python=python, test_command=test_command, timeout=timeout)
    pinned = _Pinned()
    solver = _solver(portfolio, pinned)
    solver.n = solver.n if n is None else n
    solver.recipe = Recipe(prices=prices or {})
    solver.parallel = 1  # Most fixes come early, and attempts that run alongside the winner are paid for all the same.
    solver.aimed().models()
    bug = pinned.bug = domain.bug({"file": path, "public_tests": selected, "function": function})
    logger.info("Asking the model, up to %d times", solver.n)
    answer = solver(problem=bug.problem)
    trial, path_found = bug.judge(answer.code), bug.project.root / bug.file
    patch = Patch(path_found, _diff_name(bug), bug.content, trial.content) if trial.verdict.accepted else None
    unrelated = trial.unrelated if patch else tuple(bug.unrelated)
    return RepairResult(patch, trial.verdict.feedback, tuple(bug.failing), unrelated, answer.aupair)


class _Pinned(Domain):
    """Judges against the project as it was at the start, whatever the user edits while the model works."""

    outputs = ("code",)
    bug: Bug

    def extract(self, prediction: dspy.Prediction) -> dict[str, Any]:
        return {"code": find_answer(prediction.get("code"))}

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        verdict = self.bug.judge(prediction.code).verdict
        logger.info("Attempt: %s", verdict.feedback.partition("\n")[0].removesuffix(":"))
        return verdict


def _solver(portfolio: Portfolio | PathLike | None, domain: Domain) -> Portfolio:
    if portfolio is None:
        return Portfolio(dspy.Predict("problem -> code"), domain)
    if isinstance(portfolio, Portfolio):
        return Portfolio(portfolio, domain, moves=portfolio.moves, n=portfolio.n, predictor=portfolio.plan.predictor)
    path = Path(portfolio, "portfolio.json") if Path(portfolio).is_dir() else Path(portfolio)
    state = read_state(path)
    saved = state if isinstance(state, dict) else {}
    if saved.get("outputs") not in (None, [], ["code"]):
        raise StorageError(f"{path} answers with {saved['outputs']}, not code. Give a portfolio of the code domain.")
    kind = dspy.ChainOfThought if "predict" in (saved.get("program") or ()) else dspy.Predict
    solver = Portfolio(kind("problem -> code"), domain)
    solver.load(path)
    return solver


def _absolute(given: PathLike, repo: PathLike | None) -> str:
    path, mark, inner = os.fspath(given).partition("::")
    home = Path(repo) if repo is not None and Path(repo, path).exists() else Path()
    return str((home / path).absolute()) + mark + inner


def _root(file: Path, tests: Sequence[Path]) -> Path:
    """Return the nearest folder around the file and the tests that is marked as a project, or else the nearest."""
    common = Path(os.path.commonpath([path.parent.resolve() for path in (file, *tests)]))
    around = [folder for folder in (common, *common.parents) if not (folder / "__init__.py").exists()]
    shared = (Path.home(), Path("/tmp"), Path("/"))  # A stray marker there does not make a project.
    marked = [folder for folder in around if any((folder / name).exists() for name in MARKERS)]
    here = [folder for folder in around if folder == Path.cwd()]
    return next((folder for folder in marked + here if folder not in shared), around[0])


def _diff_name(bug: Bug) -> str:
    path = bug.project.root / bug.file
    top = git(path.parent, "rev-parse", "--show-toplevel").rstrip("\n")
    base = Path(top) if top else Path.cwd() if path.is_relative_to(Path.cwd()) else bug.project.root
    return path.relative_to(base.resolve()).as_posix()
