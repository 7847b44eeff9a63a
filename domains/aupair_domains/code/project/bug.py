"""One file with failing tests: what the model is told, and what a fix has to achieve."""

from __future__ import annotations

import ast
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from aupair_dspy.domain import Verdict
from aupair_dspy.errors import DataError, SetupError

from ..feedback import short
from ..syntax import MAX_CHARACTERS, parse
from . import locate
from .fairness import foul
from .memo import Memo
from .runs import COMMAND, Check, Project, Run
from .source import IMPORTS, Source
from .splice import splice

logger = logging.getLogger(__name__)

# How the sandbox refuses the network and outside files, and how a missing package or ignored file shows.
REFUSED = re.compile(r"\[Errno 13\] Permission denied|gaierror|Temporary failure in name resolution")
ABSENT = re.compile(r"ModuleNotFoundError|FileNotFoundError|fixture '\w+' not found")
NOT_RUN = Check("failed", "It did not run.")


class NothingToFixError(DataError):
    """The tests pass already."""


@dataclass(frozen=True)
class Trial:
    """An answer's verdict, the file with that answer in it, and the tests set aside that it leaves failing."""

    verdict: Verdict
    content: bytes = b""
    unrelated: tuple[str, ...] = ()


class Bug:
    """Runs the tests on the file as it is, to learn which a fix must mend and which it must not break.

    Attributes:
        failing: The tests that a fix has to make pass.
        unrelated: Tests that were asked for and fail for a reason outside the file.
        problem: What the model is told.

    Raises:
        DataError: No test fails because of the file, or the file cannot be read as Python.
        SetupError: The tests cannot be run.
    """

    def __init__(
        self, project: Project, file: str, content: bytes, tests: Sequence[str], function: str | None = None
    ) -> None:
        self.project, self.file, self.content, self.tests = project, file, content, tests
        self.source = _source(file, content)
        self._runs, self._trials = Memo[Run](2), Memo[Trial](256)
        logger.info("Running the tests with %s", project.python.executable)
        self.before = project.run(file, content, tests)
        self._require_failures()
        traced = project.run(file, content, tests, trace=True)
        self.failing = self._related(traced)
        self._late = [name for name, check in self.failing.items() if "TookTooLong" in check.text]
        if self._late:
            logger.warning("%s is taken to hang. If it is only slow, raise the timeout.", short(self._late[0]))
        self.unrelated = [name for name in self.before.having("failed") if name not in self.failing]
        self.shown = locate.choose(self.source, file, self.failing, traced, function)
        logger.info("Running the whole suite, to learn what passes now")
        self.suite = self._run_suite(content)
        self._require_suite()
        self.problem = locate.describe(self.source, file, self.shown, self.failing)
        logger.info(
            "Tests to fix: %d. Tests to keep passing: %d. Showing the model: %s",
            len(self.failing),
            len({*self.before.having("passed"), *self.suite.having("passed")}),
            ", ".join(part.title for part in self.shown if not isinstance(part.node, IMPORTS)),
        )

    def judge(self, answer: str) -> Trial:
        """Score an answer by the share of the failing tests that it mends. Each test that it breaks joins them."""
        if len(answer) > MAX_CHARACTERS + len(self.content):
            return Trial(Verdict(0.0, "The answer is too long."))
        words, trials = locate.words_of(self.failing), []
        try:
            # An answer without the decorators may have forgotten them, or may mean that they are the bug.
            texts = [splice(self.source, answer, self.shown, words, decorate=keep) for keep in (True, False)]
            for text in dict.fromkeys(texts):
                trials.append(self._trials.get(text, self._try, text))
                if trials[-1].verdict.accepted:
                    break
        except SyntaxError as error:
            line = f" (`{short(error.text.strip())}`)" if error.text else ""
            return Trial(Verdict(0.0, f"The answer does not compile. SyntaxError: {error.msg}{line}"))
        except UnicodeEncodeError as error:
            character = ascii(error.object[error.start])
            return Trial(Verdict(0.0, f"The file's encoding lacks the character {character}. Write it as an escape."))
        return max(trials, key=lambda trial: trial.verdict.score)

    def _try(self, text: str) -> Trial:
        content = text.encode(self.source.encoding)
        tree = parse(text, strict=True)
        if ast.dump(tree) == ast.dump(self.source.tree):
            name, check = next(iter(self.failing.items()))
            return Trial(Verdict(0.0, f"The answer changes nothing in the file. {_account(name, check)}"))
        modules = {PurePosixPath(name).stem for name in self.project.test_files if "test" in PurePosixPath(name).stem}
        if reason := foul(self.source.tree, tree, modules - {"test"}, by_status=COMMAND in self.suite.checks):
            return Trial(Verdict(0.0, reason))
        after = self.project.run(self.file, content, self.tests, fixed=True)
        wanted = self._wanted(after)
        still = {name: check for name, check in wanted.items() if check.outcome != "passed"}
        broken, edited = _broken(self.before, after), after.edited - self.before.edited
        if not (still or broken or edited):
            logger.info("A fix passes the tests. Running the whole suite")
            suite = self._run_suite(content)
            broken, edited = _broken(self.suite, suite), suite.edited - self.suite.edited
            if broken:  # A test that fails now and then is not the fix's doing.
                again = self._runs.get("again", self._run_suite, self.content)
                broken = {name: check for name, check in broken.items() if name in again.having("passed")}
        if edited:
            return Trial(Verdict(0.0, f"The fix writes to {min(edited)}. Leave the tests alone."))
        mended = len(wanted) - len(still)
        report = f"It mends {mended} of {len(wanted)} failing tests" + f" and breaks {len(broken)}" * bool(broken) + "."
        if faults := sorted((broken | still).items(), key=lambda fault: fault[1] is NOT_RUN):
            report += f" {_account(*faults[0])}"
        left = tuple(name for name in self.unrelated if after.checks.get(name, NOT_RUN).outcome != "passed")
        return Trial(Verdict(mended / (len(wanted) + len(broken)), report, accepted=not faults), content, left)

    def _run_suite(self, content: bytes) -> Run:
        """Run every test. A slow one has to finish to guard a fix, so it is waited for unless the bug is a hang."""
        return self.project.run(
            self.file, content, None, fixed=content != self.content, patience=1 if self._late else 6
        )

    def _wanted(self, after: Run) -> dict[str, Check]:
        """Return how the tests that have to pass went: the failing ones, and those that could not run before."""
        new = {name: check for name, check in after.checks.items() if name not in self.before.checks}
        wanted = {name: check for name, check in new.items() if check.outcome != "skipped" and name != COMMAND}
        for name, check in self.failing.items():
            if name in after.checks or not (check.group and wanted):
                wanted[name] = after.checks.get(name, NOT_RUN)
        if COMMAND in new:
            wanted = dict.fromkeys(wanted, Check("failed", after.ending))
        return wanted

    def _require_failures(self) -> None:
        run = self.before
        opaque = COMMAND in run.checks
        if opaque and (run.result.status in (126, 127) or re.search(r"no tests ran|\bRan 0 tests", run.ending)):
            raise SetupError(f"No tests ran. Check the tests and the test command.\n{locate.clip(run.ending, 1500)}")
        if not run.having("failed"):
            passed, skipped = len(run.having("passed")), len(run.having("skipped"))
            raise NothingToFixError(
                f"No test fails ({passed} passed, {skipped} skipped), so there is nothing to fix. Name one that does."
            )
        if self.source.error_line and not re.search(r"(Syntax|Indentation|Tab)Error", run.ending):
            raise SetupError(f"{self.file} has syntax that this Python lacks. Install aupair-dspy in a newer one.")

    def _require_suite(self) -> None:
        if self.suite.result.exceeded and COMMAND not in self.suite.checks:
            raise SetupError(
                "The whole suite does not finish, so a fix cannot be checked against it. Raise the timeout, or leave "
                f"slow tests out with a test command such as \"pytest -m 'not slow'\".\n{self.suite.ending[-300:]}"
            )
        if self.unrelated:
            logger.warning("Set aside, as they fail for another reason: %s", short(", ".join(self.unrelated)))
        if others := [name for name in self.suite.having("failed") if name not in self.before.checks]:
            logger.warning("These also fail before the fix, and so do not guard it: %s", short(", ".join(others)))

    def _related(self, traced: Run) -> dict[str, Check]:
        """Return the failures that the file may be the cause of."""
        failed = {name: self.before.checks[name] for name in self.before.having("failed")}
        own = [part for part in self.source.parts if not part.owners and not isinstance(part.node, IMPORTS)]
        names = {PurePosixPath(self.file).stem, *(name for part in own for name in part.names)}
        loaded = any(traced.lines.values()) or traced.result.status < 0  # A crash takes the trace with it.
        sure: dict[str, Check] = {}
        possible: dict[str, Check] = {}
        for name, check in failed.items():
            if REFUSED.search(check.text) or self._only_imports_fault(check.text):
                continue
            if traced.lines[name] or locate.frames(self.file, check.text):
                sure[name] = check
            elif loaded and not ABSENT.search(check.text):
                (sure if names & locate.words_of({name: check}) else possible)[name] = check
        if not (sure or possible):
            raise DataError(
                f"No test fails because of {self.file}: they never run it, another module fails to load, or they lack "
                "a package, the network or an ignored file. Check the file, the tests and the interpreter.\n"
                f"{_account(*next(iter(failed.items())))}"
            )
        return sure or possible

    def _only_imports_fault(self, text: str) -> bool:
        """Tell a traceback that passes through an import of the file, to another module that cannot be loaded."""
        ours, last = (
            locate.frames(self.file, text)[-1:],
            re.findall(r'(?m)^(?:\S+\.py:\d+: in|.*File ".*", line).*', text)[-1:],
        )
        imports = [range(part.start + 1, part.end + 1) for part in self.source.parts if isinstance(part.node, IMPORTS)]
        passing = any(line in lines for line in ours for lines in imports)
        return passing and not locate.frames(self.file, "".join(last)) and "circular import" not in text


def _source(file: str, content: bytes) -> Source:
    try:
        return Source.from_bytes(content)
    except (SyntaxError, UnicodeError) as error:
        raise DataError(f"{file} cannot be read as Python: {error}. Correct that first.") from None


def _broken(before: Run, after: Run) -> dict[str, Check]:
    """Return the tests that passed and now do not. A skip is no pass, and neither is an absence."""
    now = {name: after.checks.get(name, NOT_RUN) for name in before.having("passed")}
    return {name: check for name, check in now.items() if check.outcome != "passed"}


def _account(name: str, check: Check) -> str:
    return f"{name[:200]} {'was skipped' if check.outcome == 'skipped' else 'fails'}:\n{locate.clip(check.text, 1500)}"
