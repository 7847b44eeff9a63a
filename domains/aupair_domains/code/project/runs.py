"""Runs a project's tests in the sandbox, on a scratch copy in which one file may differ."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path, PurePosixPath

from aupair_dspy.errors import SetupError

from .. import feedback
from ..sandbox import Job, Limits, Result, Sandbox
from ..sandbox.scratch import ENTRY_BYTES
from .interpreter import Interpreter
from .snapshot import Snapshot, listing

COMMAND = "the test command"
"""The name of the one test of a run whose runner gave no account of single tests."""
RUN_FACTOR = 60
"""How many times the limit of one test a whole run may take."""
TEST_FILE = re.compile(r"(^|/)(tests/.*|test_[^/]*|[^/]*_test|tests?|conftest)\.py$")


@dataclass(frozen=True)
class Check:
    """How one test went.

    Attributes:
        outcome: "passed", "failed" or "skipped".
        text: The runner's account of a failure or a skip.
        source: The code of a test that failed.
        group: Whether this stands for a file or class that could not be set up, and so for tests yet unknown.
    """

    outcome: str
    text: str = ""
    source: str = ""
    group: bool = False


@dataclass
class Run:
    """One run of the test command.

    Attributes:
        lines: The lines of the file that each test ran, if traced. Those run outside any test are under "".
        edited: The test files that changed during the run.
        ending: The last output, and how the command ended.
    """

    result: Result
    ending: str
    checks: dict[str, Check] = field(default_factory=dict)
    lines: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    edited: set[str] = field(default_factory=set)

    def having(self, outcome: str) -> list[str]:
        """Return the tests with that outcome, in the order in which they ran."""
        return [name for name, check in self.checks.items() if check.outcome == outcome]


class Project:
    """A project as it was when this was made. `limits.seconds` is the limit of one test."""

    def __init__(
        self,
        root: Path,
        names: Sequence[str],
        python: Interpreter,
        command: Sequence[str],
        sandbox: Sandbox,
        limits: Limits,
    ) -> None:
        self.root, self.python, self.command, self.sandbox, self.limits = root, python, command, sandbox, limits
        self.test_files = [name for name in names if TEST_FILE.search(name)]
        self.copy, self.moves = Snapshot(), [(str(root), "project")]
        self.copy.add(root, names, "project")
        for number, source in enumerate(python.sources):
            if source.is_dir() and not source.is_relative_to(root):
                self.copy.add(source, _importable(source), f"sources/{number}")
                self.moves.append((str(source), f"sources/{number}"))

    def run(
        self,
        file: str,
        content: bytes,
        tests: Sequence[str] | None,
        *,
        trace: bool = False,
        fixed: bool = False,
        patience: int = 1,
    ) -> Run:
        """Run some tests, or with `None` all of them, with `content` in `file`.

        Args:
            trace: Whether to note the lines of `file` that each test runs.
            fixed: Whether `content` is a fix. Tests then get twice the time, so that one near the limit does not fail
                by chance, and the first that passes it ends the run.
            patience: Multiplies the time for one test.
        """
        command = self._command(tests)
        spec = {
            "command": command,
            "environment": self.python.environment,
            "file": file,
            "everything": tests is None,
            "unittest": not any("pytest" in word for word in command[1:3]),
            "trace": trace,
            "hurry": fixed,
            "timeout": self.limits.seconds * (1 + fixed) * patience,
            "test_files": self.test_files,
            "programs": self.copy.programs,
            "links": self.copy.links,
            "sites": list(map(str, self.python.sites)),
            "first": list(map(str, self.python.first)),
            "last": [f"project/{folder}" for folder in self._import_roots(file)[:2]],
            "moves": [*self._installed_twins(file), *self.moves],
        }
        contents = {**self.copy.files, f"project/{file}": content, **_tools()}
        contents["tools/spec.json"] = json.dumps(spec).encode()
        size = sum(len(one) + 2 * ENTRY_BYTES for one in contents.values()) >> 20
        seconds = self.limits.seconds * (1 + fixed) * RUN_FACTOR
        limits = dataclasses.replace(self.limits, seconds=seconds, disk_mb=self.limits.disk_mb + size)
        launch = ("python", "-c", contents["tools/launch.py"].decode())
        return _read(self.sandbox.run(Job(launch, contents, limits=limits, readable=self.python.readable)), limits)

    def _command(self, tests: Sequence[str] | None) -> list[str]:
        program, *rest = self.command or ("pytest" if self.python.has_pytest else "unittest",)
        if program in ("pytest", "unittest"):
            program, rest = "python", ["-m", program, *rest]
        if rest[:2] == ["-m", "pytest"] and program.startswith("python") and not self.python.has_pytest:
            raise SetupError(f"{self.python.executable} has no pytest. Install it there, or give another python.")
        if rest[:2] == ["-m", "unittest"] and "discover" not in rest:
            named = rest[2:] if tests is not None else [word for word in rest[2:] if word in ("-b", "--buffer")]
            if tests or all(word.startswith("-") for word in named):
                named += [name for test in tests or ["."] for name in self._unittest_names(test)]
            rest, tests = ["-m", "unittest", *named], None
        elif "discover" in rest:
            tests = None
        return [self.python.executable if program in ("python", "python3") else program, *rest, *(tests or ())]

    def _unittest_names(self, test: str) -> list[str]:
        """Translate a path or a pytest id. Discovery is not used, as it passes over folders without `__init__.py`."""
        path, *inner = test.split("::")
        within = [name for name in self.test_files if PurePosixPath(name).is_relative_to(path)]
        paths = [path] if path.endswith(".py") else [name for name in within if "test" in name.rpartition("/")[2]]
        return [".".join([*name.removesuffix(".py").split("/"), *inner]) for name in paths if "conftest" not in name]

    def _import_roots(self, file: str) -> list[PurePosixPath]:
        """Return the folders above a file that are not in a package, the outermost first."""
        roots = [PurePosixPath()]
        for folder in PurePosixPath(file).parents[-2::-1]:
            if f"project/{folder}/__init__.py" in self.copy.files:
                break
            roots.append(folder)
        return roots

    def _installed_twins(self, file: str) -> list[tuple[str, str]]:
        """Pair the file's package, where it is also installed as a copy, with its place in the project."""
        inner = [(root, PurePosixPath(file).relative_to(root)) for root in self._import_roots(file)]
        return [
            (str(site / path.parts[0]), f"project/{root / path.parts[0]}")
            for site in self.python.sites
            for root, path in inner
            if (site / path).exists()
        ]


def tidy(text: str) -> str:
    """Remove what differs from run to run, as the text goes into cached prompts."""
    text = feedback.steady(text).replace("./project/", "")
    return re.sub(r"\x1b\[[\d;]*m| in \d+\.\d+s\b|(?m:^\s*[~^]+\n)", "", text).strip()


def _importable(folder: Path) -> list[str]:
    """Return the files of the modules and packages in another project that the interpreter imports from."""
    names = listing(folder)
    if folder.name == "src" or "__init__.py" in names:
        return names
    packages = {name.partition("/")[0] for name in names if re.fullmatch(r"\w+\.py|(\w+/){1,2}__init__\.py", name)}
    return [name for name in names if name.partition("/")[0] in packages - {"tests"}]


@cache
def _tools() -> dict[str, bytes]:
    code = files("aupair_domains.code")
    names = ("launch.py", "sitecustomize.py", "aupair_notes.py", "aupair_pytest.py")
    tools = {f"tools/{name}": (code / "project" / "inside" / name).read_bytes() for name in names}
    return tools | {"tools/aupair_semaphores.py": (code / "sandbox" / "semaphores.py").read_bytes()}


def _read(result: Result, limits: Limits) -> Run:
    output = tidy(result.stderr.decode(errors="replace"))
    run = Run(result, f"{output}\nThe run {feedback.ending(result, limits)}.".strip())
    for line in result.stdout.splitlines():
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # The tests can write here too.
            note = json.loads(line)
            if "ran" in note:
                run.lines[note["ran"]].update(map(int, note["lines"]))
            elif "edited" in note:
                run.edited.update(note["edited"])
            else:
                text = tidy(note["text"]) or f"The run {feedback.ending(result, limits)}."
                run.checks[note["test"]] = Check(note["outcome"], text, note.get("source", ""), "group" in note)
    if not run.checks:
        failed = result.status or result.exceeded
        run.checks[COMMAND] = Check("failed" if failed else "passed", run.ending, group=True)
    return run
