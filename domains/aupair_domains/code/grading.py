"""Runs the tests of one answer, each in a fresh process."""

from __future__ import annotations

import ast
import hashlib
import json
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from cachetools import LRUCache

from aupair_dspy.errors import DataError, OutageError

from . import feedback, harness
from .instrument import Guarded, guard
from .outputs import Comparison
from .sandbox import Job, Limits, LocalSandbox, Result, Sandbox
from .spreading import spread
from .suites import Case, PytestFile, Test, sources
from .syntax import reads_stdin

Notes = dict[str, Any]
T = TypeVar("T")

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
        loaded: Whether the program was loaded, for a test that imports it.
        count: How many tests pytest found.
    """

    failure: str = ""
    answered: bool = True
    loaded: bool = True
    count: int = 1


class Outcomes:
    """The latest outcomes, so that a public test which is also a hidden one runs once for an answer."""

    def __init__(self) -> None:
        self._known: LRUCache[bytes, Outcome] = LRUCache(4096)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Outcome | None:
        """Return the outcome, if it is still known."""
        with self._lock:
            return self._known.get(key)

    def keep(self, key: bytes, outcome: Outcome) -> Outcome:
        """Remember an outcome, and return it."""
        with self._lock:
            self._known[key] = outcome
        return outcome


@dataclass(frozen=True)
class Grader:
    """Runs tests against `code`, an answer to `problem`."""

    code: str
    problem: str
    sandbox: Sandbox
    limits: Limits
    comparison: Comparison
    known: Outcomes

    def outcomes(self, tests: Sequence[Test]) -> list[Outcome]:
        """Return one outcome for each test, and for each test in a pytest file."""
        subjects = self._subjects(sources(tests))
        if isinstance(tests[0], PytestFile):
            source = tests[0].test
            first = self._trial("pytests", source, subjects=subjects, place=0)
            places = range(1, first.count)
            return [first, *self._map(lambda n: self._trial("pytests", source, subjects=subjects, place=n), places)]
        # Loading does not depend on the test, so a hang there is waited for only once.
        block = next((test for test in tests if isinstance(test, Guarded)), None)
        opening = block and self._trial("blocks", block, subjects=subjects)

        def outcome(test: Any) -> Outcome:
            if isinstance(test, Case):
                return self._case(test)
            if opening and (test is block or not opening.loaded):
                return opening
            return self._trial("blocks", test, subjects=subjects)

        return self._map(outcome, tests)

    def load_failure(self) -> str:
        """Say why the program cannot be loaded, or return "". A script may well fail for want of input."""
        outcome, notes = self._attempt("blocks", Guarded(), {"subjects": []})
        wants_input = notes.get("error") in ("EOFError", "ValueError", "IndexError", "StopIteration", "SystemExit")
        return "" if wants_input and reads_stdin(self.code) else outcome.failure

    def _subjects(self, tests: Sequence[Guarded]) -> list[str]:
        """Return the builtins that the answer is meant to define anew. Tests get the true ones for all others."""
        alone = {name for test in tests if not test.needs_names for name in test.builtins}
        others = {name for test in tests for name in test.builtins}
        return sorted(alone | {name for name in others if re.search(rf"(`|\b(def|class) ){name}\b", self.problem)})

    def _map(self, function: Callable[[T], Outcome], items: Sequence[T]) -> list[Outcome]:
        # How many jobs another sandbox can take at once has nothing to do with this machine's cores.
        return spread(function, items) if isinstance(self.sandbox, LocalSandbox) else list(map(function, items))

    @cached_property
    def _setting(self) -> bytes:
        return hashlib.sha256(ascii((self.code, self.limits, id(self.sandbox))).encode()).digest()

    def _key(self, *test: object) -> bytes:
        return hashlib.sha256(self._setting + ascii(test).encode()).digest()

    def _case(self, case: Case) -> Outcome:
        # The rules for a near miss depend on the other cases, so only a crash or an exact match holds in any suite.
        anywhere = self._key(case.input, case.output)
        here = self._key(anywhere, self.comparison.rules())
        if outcome := self.known.get(anywhere) or self.known.get(here):
            return outcome
        stdin = case.input.replace("\r\n", "\n").encode(errors="replace")
        source, prelude = harness.source("script")
        files = {"solution.py": self.code.encode()}
        result = self.sandbox.run(Job(("python", "-c", source), files, stdin, self.limits, prelude=prelude))
        exact = result.stdout.decode(errors="surrogateescape").rstrip("\n") == case.output.rstrip("\n")
        key = anywhere if exact or result.exceeded or result.status else here
        return self.known.keep(key, self._judge_case(case, result))

    def _judge_case(self, case: Case, result: Result) -> Outcome:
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

    def _trial(self, runner: str, test: Guarded, **spec: object) -> Outcome:
        key = self._key(runner, test.original, spec)
        if outcome := self.known.get(key):
            return outcome
        outcome, notes = self._attempt(runner, test, spec)
        if spec.get("place") == 0:
            if "uncollected" in notes and not notes.get("test_line"):
                self._prove_pytest()
            if notes.get("count") == 0:
                raise DataError(
                    "pytest finds no test that is not skipped. Add a function whose name starts with test_."
                )
        return self.known.keep(key, replace(outcome, loaded="loaded" in notes, count=notes.get("count", 1)))

    def _prove_pytest(self) -> None:
        """Raise unless pytest works in this sandbox, so that its own breakdown is not blamed on an answer."""
        test = guard("def test_control(): assert control", pytest=True)
        passed, notes, _ = self._run("control = 1", "pytests", test, {"subjects": [], "place": 0})
        if not passed:
            raise OutageError(f"pytest does not work in the sandbox: {notes.get('uncollected', notes.get('message'))}")

    def _attempt(self, runner: str, test: Guarded, spec: dict[str, object]) -> tuple[Outcome, Notes]:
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
        files = {"solution.py": code.encode(), "spec": secret + json.dumps(spec).encode()}
        preload = ("pytest", "unittest", "pdb") if runner == "pytests" else ()
        source, prelude = harness.source(runner)
        job = Job(("python", "-c", source), files, limits=self.limits, preload=preload, prelude=prelude)
        result = self.sandbox.run(job)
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
