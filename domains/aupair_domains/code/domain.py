"""The domain of Python programs that are judged by tests."""

from __future__ import annotations

import ast
import dataclasses
import difflib
import hashlib
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import DataError, SetupError

from .extraction import find_program
from .feedback import short
from .grading import Grader, Outcomes, missing_modules
from .outputs import Comparison
from .project.bug import Bug
from .project.splice import find_answer
from .project.workshop import PathLike, Settings, Workshop, read_command
from .sandbox import Limits, LocalSandbox, Sandbox
from .suites import FORMS, Case, PytestFile, Test, read_tests, sources
from .syntax import DEFINITIONS, MAX_CHARACTERS, binding, parse, parse_shared

if TYPE_CHECKING:
    import dspy

PROJECT_INPUTS = ("file", "public_tests", "function", "source", "repo")

# Not on the domain itself, as a copy of it may be taken to another machine.
_found_modules: WeakKeyDictionary[CodeRepair, set[str]] = WeakKeyDictionary()
_workshops: WeakKeyDictionary[CodeRepair, Workshop] = WeakKeyDictionary()
_outcomes: WeakKeyDictionary[CodeRepair, Outcomes] = WeakKeyDictionary()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_outcomes.clear)  # Another thread may have held a lock.


class CodeRepair(Domain):
    """Scores a Python program by the share of tests it passes, each in a fresh sandboxed process.

    The inputs are `problem` and, optionally, `public_tests`. The labels are `tests` and, optionally, a reference
    `code`. Tests are a list of blocks that raise on failure, a list of `{"input", "output"}` cases, or pytest source.

    With `repo`, it repairs a file of that project instead. The inputs are then `file` and, optionally, `public_tests`,
    which like the label `tests` are paths or pytest ids. `prepare` writes the `problem`, and `code` holds the
    definitions to replace.

    Args:
        examples: The training set to use when `compile` is given none.
        timeout: Seconds for one test, not counting the wait for a free core.
        sandbox: Where programs run. The default is `LocalSandbox()`.
        limits: The caps on memory, processes and files. `timeout` replaces its `seconds`.
        tolerance: The absolute or relative error that a printed float may have.
        strict_lines: Whether a plain list of numbers must also be broken into the expected lines.
        repo: The top folder of a project.
        python: The project's interpreter. By default a virtual environment in `repo`, the active one, or this one.
        test_command: What runs the project's tests; their paths are appended. By default pytest, or else unittest.
    """

    outputs = ("code",)

    def __init__(
        self,
        examples: Sequence[dspy.Example] | None = None,
        timeout: float = 10.0,
        *,
        sandbox: Sandbox | None = None,
        limits: Limits | None = None,
        tolerance: float = 1e-6,
        strict_lines: bool = False,
        repo: PathLike | None = None,
        python: PathLike | None = None,
        test_command: str | Sequence[str] | None = None,
    ) -> None:
        if repo is None and (python or test_command):
            raise SetupError("python and test_command are for a project's tests. Give its top folder as repo.")
        if repo is not None and not (isinstance(repo, str | os.PathLike) and Path(repo).is_dir()):
            raise SetupError(f"There is no folder {str(repo)!r}. Give the project's top folder as repo.")
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise SetupError(f"timeout is {timeout!r}. Give the seconds that one test may take, such as 10.")
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise SetupError(f"tolerance is {tolerance!r}. Give a number from 0 to below 1, such as 1e-6.")
        if sandbox is not None and (isinstance(sandbox, type) or not callable(getattr(sandbox, "run", None))):
            raise SetupError(f"sandbox is {sandbox!r}. Give an object with a method run(job), such as LocalSandbox().")
        self.examples = examples
        self.timeout = timeout
        self.sandbox = LocalSandbox() if sandbox is None else sandbox
        self.limits = limits or Limits()
        self.tolerance = tolerance
        self.strict_lines = strict_lines
        self.repo = None if repo is None else Path(repo).resolve()
        self.python = Path(python).absolute() if python and Path(python).exists() else python
        self.test_command = read_command(test_command)

    def prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """For a project, return the `problem`: any given one, then the relevant code and the failing output."""
        if self.repo is None:
            return {}
        return {"problem": "\n\n".join(filter(None, [inputs.get("problem"), self.bug(inputs).problem]))}

    def bug(self, inputs: Mapping[str, Any]) -> Bug:
        """Return what the tests of a project's problem show. It is worked out again only when the project changes."""
        limits = dataclasses.replace(self.limits, seconds=self.timeout)
        settings = Settings(self.repo or ".", self.python, self.test_command, self.sandbox, limits)
        # `tests` is among the inputs where the user has no hidden tests to keep apart.
        tests = inputs["tests"] if "tests" in inputs else inputs.get("public_tests")
        return _workshops.setdefault(self, Workshop()).bug(settings, inputs, tests)

    def extract(self, prediction: dspy.Prediction) -> dict[str, Any]:
        """Return the program without fences or prose."""
        return {"code": (find_answer if self.repo else find_program)(prediction.get("code"))}

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        """Return the share of the example's `tests` that pass, and name the first failure."""
        if self.repo:
            return self.verify({name: value for name, value in example.items() if value is not None}, prediction)
        return self._judge(prediction, _hidden_tests(example), example.get("problem"))

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        """Return the share of `public_tests` that pass, and accept if all do.

        Without public tests nothing is accepted. A program that loads then scores 1, one that only parses 0.5, and
        programs vote together if they differ only in layout, comments and the names of variables.

        In a project, the score is the share of the failing tests that are mended, and a fix must break no other.
        """
        if self.repo:
            return self.bug(inputs).judge(self.extract(prediction)["code"]).verdict
        return self._judge(prediction, read_tests(inputs.get("public_tests"), "public_tests"), inputs.get("problem"))

    def check(self, example: dspy.Example) -> None:
        """Make sure that the example's tests can be run here.

        Raises:
            DataError: Tests are missing, misnamed or malformed, cannot fail, do not compile or import what is absent.
            SetupError: This machine cannot isolate programs.
        """
        if self.repo:
            self._check_project(example)
            return
        hidden, public = _hidden_tests(example), read_tests(example.get("public_tests"), "public_tests")
        fields = list(example.keys())
        if "public_tests" not in fields:
            if close := difflib.get_close_matches("public_tests", fields, n=1, cutoff=0.8):
                raise DataError(f"There is a field `{close[0]}` but no `public_tests`. Rename it.")
        elif public and "public_tests" not in example.inputs():
            raise DataError(
                "`public_tests` is not an input, so answers could not be verified with it. "
                'Use .with_inputs("problem", "public_tests").'
            )
        modules = {"sys"} | {"pytest" for test in hidden + public if isinstance(test, PytestFile)}
        for test in sources(hidden + public):
            modules |= {name.partition(".")[0] for name in test.imports}
            try:
                parse(test.original, strict=True)
            except SyntaxError as error:
                raise DataError(f"A test does not compile: {error.msg} on line {error.lineno}. Correct it.") from None
        found = _found_modules.setdefault(self, set())
        if modules - found and (missing := missing_modules(self.sandbox, modules - found)):
            raise DataError(
                f"The tests import `{missing[0]}`, which the sandbox lacks. If that is the answer, import it as "
                "`solution` or just use its names. Otherwise install it, and not as an editable project."
            )
        found |= modules

    def _check_project(self, example: dspy.Example) -> None:
        inputs = dict(example.inputs())
        if labels := [name for name in PROJECT_INPUTS if example.get(name) and name not in inputs]:
            raise DataError(f"`{labels[0]}` is not an input. List it in .with_inputs(...).")
        if example.get("tests") and not (inputs.get("tests") or inputs.get("public_tests")):
            raise DataError(
                "Without `public_tests` the model is shown every failure, those of the label `tests` too. "
                "Add `public_tests`, or rename `tests` to it."
            )
        self.bug(inputs)

    def _judge(self, prediction: dspy.Prediction, tests: list[Test], problem: object) -> Verdict:
        code = self.extract(prediction)["code"]
        if len(code) > MAX_CHARACTERS:
            return Verdict(0.0, f"The answer is longer than {MAX_CHARACTERS:,} characters.")
        try:
            tree = parse_shared(code)
        except SyntaxError as error:
            line = f" on line {error.lineno} (`{short(error.text.strip())}`)" if error.text else ""
            return Verdict(0.0, f"The program does not compile. SyntaxError: {error.msg}{line}")
        if not tree.body:
            return Verdict(0.0, "The answer holds no code.")
        limits = dataclasses.replace(self.limits, seconds=self.timeout)
        expected = [test.output for test in tests if isinstance(test, Case)]
        comparison = Comparison(expected, tolerance=self.tolerance, strict_lines=self.strict_lines)
        known = _outcomes.get(self) or _outcomes.setdefault(self, Outcomes())
        grader = Grader(code, str(problem or ""), self.sandbox, limits, comparison, known)
        if not tests:
            if failure := grader.load_failure():
                return Verdict(0.5, f"Failed at {failure}")
            return Verdict(1.0, "The program loads. There are no tests to run.", vote=_digest(_shape(parse(code))))
        outcomes = grader.outcomes(tests)
        failures = [outcome.failure for outcome in outcomes if outcome.failure]
        passed = len(outcomes) - len(failures)
        report = f"Passed {passed} of {len(outcomes)} tests." + (f" First failure: {failures[0]}" if failures else "")
        # Crashing alike is no sign of being right, so only values vote.
        behaviour = [outcome.failure if outcome.answered else None for outcome in outcomes]
        vote = _digest(behaviour) if any(outcome.answered for outcome in outcomes) else None
        return Verdict(passed / len(outcomes), report, accepted=not failures, vote=vote)


def _hidden_tests(example: dspy.Example) -> list[Test]:
    fields = list(example.keys())
    if "tests" not in fields:
        close = [name for name in fields if "test" in name.lower() and name != "public_tests"]
        remedy = f"Rename `{close[0]}` to `tests`." if close else f"Add `tests`: {FORMS}."
        raise DataError(f"There is no field `tests`, only {fields}. {remedy}")
    if not (tests := read_tests(example["tests"], "tests")):
        raise DataError(f"`tests` is empty, so no answer can be scored. Give {FORMS}.")
    return tests


def _shape(tree: ast.Module) -> list[object]:
    """Return what is left of a program without its docstrings, annotations and choice of variable names."""
    nodes: list[ast.AST] = [tree]
    variables = {binding(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.arg)}
    numbers: dict[object, int] = {}
    shape: list[object] = []
    for node in nodes:
        if isinstance(node, DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
        for field, value in ast.iter_fields(node):
            if field in ("annotation", "returns"):
                continue
            values = value if isinstance(value, list) else [value]
            nodes += [child for child in values if isinstance(child, ast.AST)]
            if field in ("id", "arg") and value in variables:
                values = [numbers.setdefault(value, len(numbers))]
            shape.append([type(one).__name__ if isinstance(one, ast.AST) else _literal(one) for one in values])
    return shape


def _literal(value: object) -> object:
    return hex(value) if type(value) is int else value  # repr refuses very long integers.


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
