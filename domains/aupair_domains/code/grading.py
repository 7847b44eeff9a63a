"""Runs the tests of one answer, each in a fresh process."""

from __future__ import annotations

import ast
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aupair_dspy.errors import DataError, OutageError

from . import feedback, harness
from .instrument import Guarded, guard
from .outputs import Comparison
from .sandbox import Job, Limits, Result, Sandbox
from .suites import Case, PytestFile, Test, sources
from .syntax import reads_stdin

Notes = dict[str, Any]

SCRIPT = """
__import__("random").seed(0)
__file__ = __import__("sys").argv[0] = "solution.py"
exec(compile(__import__("pathlib").Path(__file__).read_text("utf-8"), __file__, "exec"))
"""
FIND_MODULES = """
import importlib.util, sys
print(*(name for name in sys.argv[1:] if not importlib.util.find_spec(name)))
"""


@dataclass(frozen=True)
class Outcome:
    """How one test went.

    Attributes:
        failure: The test and what went wrong, or "" for a pass.
        answered: Whether the program came back with a value, right or wrong.
    """

    failure: str = ""
    answered: bool = True


@dataclass(frozen=True)
class Grader:
    """Runs tests against `code`, an answer to `problem`."""

    code: str
    problem: str
    sandbox: Sandbox
    limits: Limits
    comparison: Comparison

    def outcomes(self, tests: Sequence[Test]) -> Iterator[Outcome]:
        """Yield one outcome for each test, and for each test in a pytest file."""
        subjects = self._subjects(sources(tests))
        unloadable = None
        for test in tests:
            if isinstance(test, Case):
                yield self._case(test)
            elif isinstance(test, PytestFile):
                yield from self._pytest(test.test, subjects)
            elif unloadable:  # Loading does not depend on the test, so a hang there is waited for only once.
                yield unloadable
            else:
                outcome, notes = self._trial("blocks", test, subjects=subjects)
                unloadable = None if "loaded" in notes else outcome
                yield outcome

    def load_failure(self) -> str:
        """Say why the program cannot be loaded, or return "". A script may well fail for want of input."""
        outcome, notes = self._trial("blocks", Guarded(), subjects=[])
        wants_input = notes.get("error") in ("EOFError", "ValueError", "IndexError", "StopIteration", "SystemExit")
        return "" if wants_input and reads_stdin(self.code) else outcome.failure

    def _subjects(self, tests: Sequence[Guarded]) -> list[str]:
        """Return the builtins that the answer is meant to define anew. Tests get the true ones for all others."""
        alone = {name for test in tests if not test.needs_names for name in test.builtins}
        others = {name for test in tests for name in test.builtins}
        return sorted(alone | {name for name in others if re.search(rf"(`|\b(def|class) ){name}\b", self.problem)})

    def _case(self, case: Case) -> Outcome:
        stdin = case.input.replace("\r\n", "\n").encode(errors="replace")
        result = self.sandbox.run(
            Job(("python", "-c", SCRIPT), {"solution.py": self.code.encode()}, stdin, self.limits)
        )
        name = f"input {feedback.short(repr(case.input[:1000]))}"
        error = "" if result.exceeded else feedback.traceback_of(result.stderr, self.code)
        if result.exceeded or result.status:
            expected = feedback.short(repr(case.output[:1000].rstrip()))
            error = error or feedback.ending(result, self.limits)
            return Outcome(f"{name}: expected {expected}, but the program {error}", answered=False)
        printed = result.stdout.decode(errors="surrogateescape")
        if difference := self.comparison.difference(case.output, printed):
            return Outcome(f"{name}: {difference}" + (error and f"; it {error}"), answered=bool(printed.strip()))
        return Outcome()

    def _pytest(self, test: Guarded, subjects: list[str]) -> Iterator[Outcome]:
        place, count = 0, 1
        while place < count:
            outcome, notes = self._trial("pytests", test, subjects=subjects, place=place)
            if place == 0:
                count = notes.get("count", 1)
                if "uncollected" in notes and not notes.get("test_line"):
                    self._prove_pytest()
            if count == 0:
                raise DataError(
                    "pytest finds no test that is not skipped. Add a function whose name starts with test_."
                )
            yield outcome
            place += 1

    def _prove_pytest(self) -> None:
        """Raise unless pytest works in this sandbox, so that its own breakdown is not blamed on an answer."""
        test = guard("def test_control(): assert control", pytest=True)
        passed, notes, _ = self._run("control = 1", "pytests", test, {"subjects": [], "place": 0})
        if not passed:
            raise OutageError(f"pytest does not work in the sandbox: {notes.get('uncollected', notes.get('message'))}")

    def _trial(self, runner: str, test: Guarded, **spec: object) -> tuple[Outcome, Notes]:
        passed, notes, result = self._run(self.code, runner, test, spec)
        if not (notes or result.exceeded):
            # Either the harness did not start, which is no score, or the answer wiped its notes.
            _, signs_of_life, control = self._run("", runner, test, spec)
            if not signs_of_life:
                reason = control.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                if reason.startswith("SyntaxError"):
                    raise DataError(f"A test does not compile: {reason}. Correct it.")
                raise OutageError(f"The sandbox could not start a test: {reason or f'status {control.status}'}")
            passed, notes, result = self._run(self.code, runner, test, spec)
        return Outcome() if passed else self._failure(test, notes, result), notes

    def _run(self, code: str, runner: str, test: Guarded, spec: dict[str, object]) -> tuple[bool, Notes, Result]:
        mark, secret = secrets.token_hex(8), secrets.token_hex(16).encode()
        spec = spec | {
            "test": test.source,
            "mark": mark,
            "fixed_skips": test.fixed_skips,
            "imports": sorted(test.imports - {"builtins", "sys"}),
            "one_of": [] if test.needs_names else sorted(test.builtins),
            "shared": re.findall(r"\w+", " ".join(re.findall(r"\bglobal ([\w, ]+)", code))),
        }
        files = {"solution.py": code.encode(), "spec": json.dumps(spec).encode(), "secret": secret}
        preload = ("pytest", "unittest", "pdb") if runner == "pytests" else ()
        result = self.sandbox.run(Job(harness.command(runner), files, limits=self.limits, preload=preload))
        notes: Notes = {}
        for note in result.stdout.split(mark.encode(), 10)[1:]:
            with suppress(ValueError, TypeError):
                notes = json.loads(note.partition(b"\n")[0]) | notes
        return secret in result.stdout and not result.exceeded, notes, result

    def _failure(self, test: Guarded, notes: Notes, result: Result) -> Outcome:
        statement = feedback.failed_statement(test, notes.get("test_line"))
        if "error" not in notes or result.exceeded:
            what = f"the program {feedback.ending(result, self.limits)}"
        elif notes["fraud"]:
            what = notes["fraud"]
        elif notes["asserted"]:
            what = feedback.mismatch(test, statement, notes)
        else:
            error = f"{notes['error']}: {notes['message']}"
            what = feedback.raised(
                error if statement else notes.get("uncollected", error), notes["program_line"], self.code
            )
        if "loaded" not in notes:
            return Outcome(f"loading the program: {what}", answered=False)
        source = statement and ast.get_source_segment(test.original, statement)
        source = source or ("" if "name" in notes else test.original.strip())
        name = " ".join(filter(None, [feedback.short(notes.get("name", "")), source and f"`{feedback.short(source)}`"]))
        return Outcome(f"{name}: {what}", answered=bool(notes.get("asserted") and not notes["fraud"]))


def missing_modules(sandbox: Sandbox, names: Iterable[str]) -> list[str]:
    """Return the top-level modules that a program in the sandbox cannot import."""
    result = sandbox.run(Job(("python", "-c", FIND_MODULES, *sorted(names))))
    if result.status:
        raise OutageError(f"The sandbox could not run Python: {result.stderr.decode(errors='replace')[-200:]}")
    return result.stdout.decode().split()
