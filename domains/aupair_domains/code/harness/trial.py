"""Loads the answer, gives a test its view of it, and reports how the test went."""

from __future__ import annotations

import builtins
import math
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from json import dumps, loads
from os import _exit, getpid, write
from types import ModuleType
from typing import Any

from .honesty import ATOMS, Inspector, holds

SECRET_BYTES = 32  # The file `spec` starts with the secret, and is deleted before the answer runs.
PID = 0  # Set when the test starts, as these definitions may have been run before the fork.


class Names(dict[str, Any]):
    """The builtins of a test: the true ones, and behind them the answer's globals as they are at that moment."""

    program: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.program[name]


# A process runs one trial. These are made ahead of it, as copying them after the fork would touch many pages.
NAMES = Names(vars(builtins), math=math)
ORIGINALS: list[tuple[Any, dict[str, Any]]] = [(math, dict(vars(math)))]


class Trial:
    """One test of one answer. Standard output carries the notes, so the answer's own goes to standard error."""

    def __init__(self) -> None:
        self.spec = loads(read("spec", SECRET_BYTES).decode())
        os.unlink("spec")  # noqa: PTH108
        self.channel = os.dup(1)
        os.dup2(2, 1)
        self.folder = os.getcwd()  # noqa: PTH109
        self.test = compile(self.spec["test"], "test_solution.py", "exec", dont_inherit=True)
        self.inspector = Inspector(self.spec["test"])
        self.values: dict[int, Any] = {}
        self.fraud = ""
        self.originals = ORIGINALS
        for name in self.spec["imports"]:
            with suppress(ImportError):
                self.protect(import_module(name))
        self.names = NAMES
        self.names.update(__guard__=self.guard, __import__=_import)

    def note(self, **facts: object) -> None:
        """Tell the parent something at once, as the test may never end."""
        write(self.channel, f"\n{self.spec['mark']}{dumps(facts)}\n".encode())

    def protect(self, *tools: object) -> None:
        """Fail the test if the answer replaces anything in these modules or classes."""
        self.originals += [(tool, dict(vars(tool))) for tool in tools]

    def load(self) -> None:
        """Import the answer as `solution`."""
        self.note(started=True)
        module = sys.modules["solution"] = sys.modules["__main__"] = ModuleType("solution")
        module.__file__ = "solution.py"
        self.names.program = vars(module)
        self.names.program["__builtins__"] = builtins
        code = compile(read("solution.py").decode(), "solution.py", "exec", dont_inherit=True)
        random.seed(0)
        exec(code, vars(module))
        sys.settrace(None)
        sys.setprofile(None)
        self._check_tools()
        self.note(loaded=True)
        subjects = {name: vars(module)[name] for name in self.spec["subjects"] if callable(vars(module).get(name))}
        self.names.update(subjects)
        if self.spec["one_of"] and subjects.keys().isdisjoint(self.spec["one_of"]):
            raise NameError("the program does not define " + " or ".join(self.spec["one_of"]))

    def guard(self, value: Any, site: int, searched: bool = False) -> Any:
        """Pass on a value that the test is about to compare, or to search with `in`, unless it matches everything."""
        self.values.pop(site, None)
        self.values[site] = value
        kind = type(value)
        if kind in ATOMS or (searched and kind in (set, frozenset, dict)):
            return value
        vacuous = searched and hasattr(kind, "__contains__") and holds(lambda: object() in value and "\0q" in value)
        if liar := kind if vacuous else self.inspector.liar(value):
            self.fraud = f"an object of type {liar.__name__} matches everything, which is not an answer"
            raise AssertionError
        return value

    def attempt(self, run: Callable[[Trial], None]) -> int | None:
        """Run the test. Return the descriptor on which to prove a pass, or `None` after a failure."""
        try:
            run(self)
            self._check_tools()
            if self.fraud:  # The test caught the exception.
                raise AssertionError
        except BaseException as error:
            if getpid() == PID:
                self.note(**self._describe(error))
            return None
        return self.channel

    def _check_tools(self) -> None:
        for tool, before in self.originals:
            now = vars(tool)
            for name, value in before.items():
                if now.get(name) is not value and callable(value) and not self._may_change(name):
                    self.fraud = f"the program replaces {tool.__name__}.{name}, which tests rely on"
                    raise AssertionError

    def _may_change(self, name: str) -> bool:
        """Tell a change that the test makes itself, or that a module makes to its private state."""
        marks = (f".{name} =", f".{name}=", f"{name}'", f'{name}"')
        return name.startswith("_") or any(mark in self.spec["test"] for mark in marks)

    def _describe(self, error: BaseException) -> dict[str, object]:
        lines: dict[str, int] = {}
        last, trace = "", error.__traceback__
        while trace:
            last = trace.tb_frame.f_code.co_filename
            lines[last] = trace.tb_lineno
            trace = trace.tb_next
        return {
            "error": type(error).__name__,
            "message": self._text(str, error),
            "fraud": self.fraud,
            "asserted": isinstance(error, AssertionError) and "solution.py" not in lines,
            "test_line": lines.get("test_solution.py"),
            "program_line": lines.get("solution.py"),
            "values": [(site, self._text(repr, value)) for site, value in list(self.values.items())[-6:]],
        }

    def _text(self, render: Callable[[object], str], value: object) -> str:
        try:
            return render(value)[:20_000].replace(self.folder, ".")
        except Exception:
            return f"<{type(value).__name__}>"


def _import(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    """Import for a test. It sees the answer's names anyway; a star would let them hide builtins or pose as tests."""
    if name == "solution" and fromlist == ("*",):
        return ModuleType(name)
    return __import__(name, scope, local, fromlist, level)


def read(name: str, start: int = 0, size: int = -1) -> bytes:
    """Read part of a file, and nothing else of it."""
    with open(name, "rb", buffering=0) as file:  # noqa: PTH123
        file.seek(start)
        return file.read(size)


def conclude(secret: bytes, channel: int | None) -> None:
    """Prove a pass with the secret, which no variable held while the answer ran. A fork of the test proves nothing."""
    if channel is not None and getpid() == PID:
        write(channel, secret)
    _exit(0)
