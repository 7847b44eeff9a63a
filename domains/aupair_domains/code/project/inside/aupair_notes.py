"""Tells the parent how each test went, and which lines of the file under repair it ran."""

from __future__ import annotations

import inspect
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

WORK = Path(__file__).parents[1]
SPEC = json.loads((WORK / "tools" / "spec.json").read_bytes())
FILE = str(WORK / "project" / SPEC["file"])
TIMERS = ((signal.SIGPROF, signal.ITIMER_PROF, 1), (signal.SIGALRM, signal.ITIMER_REAL, 3))
LINE_EVENTS, EVENTS = 50_000, 500_000  # For one test. Tracing then gets coarser, and stops.

# Taken now, as tests replace such things with mocks.
_channel = os.open(os.environ.get("AUPAIR_NOTES", os.devnull), os.O_WRONLY | os.O_APPEND)
_write, _dumps = os.write, json.dumps


class TookTooLong(BaseException):
    """Not an `Exception`, so that a loop that catches those ends too."""


def note(**facts: object) -> None:
    """Tell the parent something at once, as the run may never end."""
    _write(_channel, f"\n{_dumps(facts)}\n".encode())


class Recorder:
    """Follows one test at a time. Between tests, lines are noted under the name ""."""

    def __init__(self) -> None:
        self.test = os.environ.get("AUPAIR_TEST", "")
        self.lines: set[int] = set()
        self.files: dict[str, bool] = {}
        self.events = 0
        self.late = False
        self.outcome = self.text = ""
        self.stamps: dict[str, object] = {}

    @property
    def hopeless(self) -> bool:
        """Whether a fix hangs, which is waited for only once."""
        return self.late and bool(SPEC["hurry"])

    def start(self, test: str) -> None:
        """Begin a test. If nothing more is heard of it, it has failed."""
        self.stamps = self.stamps or _stamps()
        self._turn_to(test)
        self.outcome = self.text = ""
        note(test=test, outcome="failed", text="")
        self.allow(SPEC["timeout"])

    def report(self, outcome: str, text: str = "") -> None:
        """Take the outcome of a part of the test. The worst one stands."""
        order = ["", "passed", "skipped", "failed"]
        if order.index(outcome) > order.index(self.outcome):
            self.outcome, self.text = outcome, text

    def finish(self, function: Any) -> None:
        """End the test, whose code is `function`."""
        self.allow(0)
        source = ""
        if self.outcome == "failed":
            with suppress(OSError, TypeError, SyntaxError):
                source = inspect.getsource(function)
        note(test=self.test, outcome=self.outcome or "failed", text=self.text[-20_000:], source=source[:20_000])
        self._turn_to("")

    def close(self) -> None:
        """Note what is left, and the test files that were changed."""
        self._turn_to("")
        if self.stamps:
            note(edited=[name for name, stamp in _stamps().items() if stamp != self.stamps[name]])

    def allow(self, seconds: float) -> None:
        """Interrupt after that much computing, or three times as much waiting. 0 stops the clocks."""
        if threading.current_thread() is threading.main_thread():
            for number, timer, factor in TIMERS:
                signal.signal(number, self._interrupt)
                signal.setitimer(timer, seconds * factor, seconds * factor)

    def trace(self) -> None:
        """Follow the lines of the file, if this run is for that."""
        if SPEC["trace"]:
            self.events = 0
            threading.settrace(self._call)
            sys.settrace(self._call)

    def _turn_to(self, test: str) -> None:
        lines, self.lines = self.lines, set()
        if lines:
            note(ran=self.test, lines=list(lines))
        self.test = test
        if SPEC["trace"]:
            os.environ["AUPAIR_TEST"] = test
        self.trace()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        self.late = True
        raise TookTooLong("the test ran past its time limit")

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.events += 1
        if self.events > EVENTS and self.test:
            sys.settrace(None)
        name = frame.f_code.co_filename
        if name not in self.files:
            self.files[name] = name.endswith(".py") and os.path.realpath(name) == FILE
        return self._line if self.files[name] else None

    def _line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.events += 1
        if event == "line":
            self.lines.add(frame.f_lineno)
            frame.f_trace_lines = self.events < LINE_EVENTS or not self.test
        return self._line


def _stamps() -> dict[str, object]:
    stamps: dict[str, object] = dict.fromkeys(SPEC["test_files"])
    for name in stamps:
        with suppress(OSError):
            stamps[name] = hash((WORK / "project" / name).read_bytes())
    return stamps


recorder = Recorder()


def watch_unittest() -> None:
    """Follow the tests of `python -m unittest`, and of the runners that build on it."""
    import unittest

    class Result(unittest.TextTestResult):
        def startTest(self, test: Any) -> None:
            self.counts = [len(found) for found in self._lists()]
            recorder.start(test.id())
            super().startTest(test)

        def stopTest(self, test: Any) -> None:
            super().stopTest(test)
            if not hasattr(self, "counts") or recorder.test != test.id():  # Python 3.12.1 starts no skipped test.
                return
            recorder.report("passed")
            for place, found in enumerate(self._lists()):
                for _, text in found[self.counts[place] :]:
                    recorder.report("failed" if place < 2 else "skipped", text)
            recorder.finish(getattr(test, getattr(test, "_testMethodName", ""), None))
            self.shouldStop |= recorder.hopeless

        def addError(self, test: Any, err: Any) -> None:
            super().addError(test, err)
            if not recorder.test or type(test).__name__ == "_FailedTest":  # A module or class could not be set up.
                note(test=test.id(), outcome="failed", text=self.errors[-1][1], group=True)

        def _lists(self) -> list[list[Any]]:
            return [self.failures, self.errors, self.skipped, self.expectedFailures]

    unittest.TextTestRunner.resultclass = Result  # type: ignore[assignment]
