"""Turns the inputs of a problem into a `Bug`, running the tests on the unchanged project only once."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aupair_dspy.errors import DataError, SetupError

from ..sandbox import Limits, Sandbox
from .bug import Bug
from .interpreter import find_interpreter
from .memo import Memo
from .runs import TEST_FILE, Project
from .snapshot import listing, stamp

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Settings:
    """How a project's tests are run. An empty `command` stands for pytest, or unittest where that is missing."""

    repo: PathLike
    python: PathLike | None
    command: tuple[str, ...]
    sandbox: Sandbox
    limits: Limits


def read_command(command: str | Sequence[str] | None) -> tuple[str, ...]:
    """Split a command as a shell would. One that needs a shell is given to `sh`."""
    if not isinstance(command, str):
        return tuple(map(os.fspath, command or ()))
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise SetupError(f"The test command {command!r} cannot be read: {error}. Check its quotes.") from None
    if words and ("=" in words[0] or any(word in ("&&", "||", "|") or word.endswith(";") for word in words)):
        return ("sh", "-c", f'{command} "$@"', "sh")
    return tuple(words)


class Workshop:
    """Keeps the projects and bugs that one domain has met, for as long as their files stay the same."""

    def __init__(self) -> None:
        self._projects, self._bugs = Memo[Project](4), Memo[Bug](1024)

    def bug(self, settings: Settings, inputs: Mapping[str, Any], tests: object) -> Bug:
        """Return the bug in the input `file` that `tests` show.

        Raises:
            DataError: A path is missing or outside the project, the file is a test, or no test fails because of it.
            SetupError: The tests cannot be run.
        """
        root = Path(inputs.get("repo") or settings.repo).resolve()
        if not root.is_dir():
            raise DataError(f"There is no folder {root}. Give the project's top folder as repo.")
        if not isinstance(inputs.get("file"), str | os.PathLike):
            raise DataError("The input `file` is missing. Give the path of the file to repair, within the project.")
        file, selected = _inside(root, inputs["file"]), _tests(root, tests)
        if not file.endswith(".py") or not (root / file).is_file():
            raise DataError(f"{file} is not a Python file. Give the .py file that holds the bug.")
        if TEST_FILE.search(file):
            raise DataError(f"{file} is part of the tests, which a fix may not edit. Give the file that they test.")
        paths = [path for test in selected if (root / (path := test.partition("::")[0])).is_file()]
        names = sorted({*listing(root), file, *paths})
        state = (root, stamp(root, names), str(settings.python), settings.command, settings.limits)
        source, function = inputs.get("source"), inputs.get("function")

        def project() -> Project:
            python = find_interpreter(root, settings.python)
            return Project(root, names, python, settings.command, settings.sandbox, settings.limits)

        def bug() -> Bug:
            found = self._projects.get(state, project)
            if (content := source.encode() if source else found.copy.files.get(f"project/{file}")) is None:
                raise DataError(f"{file} cannot be read. Check its permissions.")
            return Bug(found, file, content, selected, function)

        return self._bugs.get((state, file, selected, source, function), bug)


def _tests(root: Path, tests: object) -> tuple[str, ...]:
    tests = [] if tests is None else [tests] if isinstance(tests, str | os.PathLike) else tests
    if not isinstance(tests, Sequence) or not all(isinstance(test, str | os.PathLike) for test in tests):
        raise DataError(f"The tests are {tests!r}. Give paths in the project, such as tests/test_a.py::test_b.")
    pieces = [os.fspath(test).partition("::") for test in tests]
    names = [_inside(root, path) + mark + inner for path, mark, inner in pieces]
    return tuple(f"./{name}" if name.startswith(("-", "@")) else name for name in names)


def _inside(root: Path, path: PathLike) -> str:
    full = Path(os.path.realpath(root / path))
    if not os.path.exists(full):  # noqa: PTH110 (It does not raise for a name that is too long.)
        raise DataError(f"There is no {os.fspath(path)[:200]!r} in {root}. Give a path in the project.")
    if not full.is_relative_to(root):
        raise DataError(f"{full} lies outside the project {root}. Give a folder that holds it as repo.")
    return full.relative_to(root).as_posix()
