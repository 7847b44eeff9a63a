"""Runs one test of a pytest file against the answer."""

from __future__ import annotations

import os
import sys
import unittest
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from .trial import Trial

OPTIONS = (
    "--assert=plain --capture=no --tb=no --noconftest -q -c /dev/null --rootdir=. --confcutdir=. -p no:cacheprovider"
)


class Source(pytest.Module):
    """The test file, which sees the answer's names without having them collected as tests or fixtures."""

    trial: Trial

    def _getobj(self) -> ModuleType:
        module = sys.modules["test_solution"] = ModuleType("test_solution")
        vars(module).update(__builtins__=self.trial.names, __file__=str(self.path))
        try:
            exec(self.trial.test, vars(module))
        except BaseException as error:
            self.session.stash[FAILURE] = error
            raise
        for name, value in list(vars(module).items()):
            if name.lower().startswith("test") and value is self.trial.names.program.get(name):
                del vars(module)[name]
        return module


FAILURE = pytest.StashKey[BaseException]()


class Plugin:
    """Picks the test at the place that the parent asks for, and keeps the first exception."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.passed = False
        self.failure: BaseException | None = None

    def pytest_pycollect_makemodule(self, module_path: Path, parent: pytest.Collector) -> Source:
        source = Source.from_parent(parent, path=module_path)
        source.trial = self.trial
        return source

    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        self.failure = session.stash.get(FAILURE, None)
        if not session.testsfailed and not self.failure:
            counted = [item for item in items if not self._set_aside(item)]
            items[:] = counted[self.trial.spec["place"] :][:1]
            self.trial.note(count=len(counted), name=items[0].nodeid.partition("::")[2] if items else "")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.trial.note(uncollected=str(report.longrepr).strip().splitlines()[-1])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo:
            self.failure = self.failure or call.excinfo.value
        self.passed |= call.when == "call" and report.passed
        return report

    def _set_aside(self, item: pytest.Item) -> bool:
        """Tell whether the tests' author, and not the answer, has marked the test as not to be counted."""
        for mark in item.iter_markers():
            conditions = [mark.kwargs["condition"]] if "condition" in mark.kwargs else mark.args
            if mark.name == "skip" and not str(mark.kwargs.get("reason")).startswith("got empty parameter set"):
                return True
            if mark.name in ("skipif", "xfail"):
                met = any(eval(one, {"sys": sys, "os": os}) if isinstance(one, str) else one for one in conditions)
                if not conditions or (met and self.trial.spec["fixed_skips"]):
                    return True
        return self.trial.spec["fixed_skips"] and any(
            getattr(getattr(item, owner, None), "__unittest_skip__", False) for owner in ("obj", "cls")
        )


def run(trial: Trial) -> None:
    """Raise unless the test passes. A skip is no pass."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    Path("test_solution.py").touch()
    runner = sys.modules["_pytest.runner"]
    trial.protect(pytest, runner, pytest.Function, pytest.CallInfo, pytest.TestReport, unittest.TestCase)
    trial.load()
    os.chdir(trial.folder)
    plugin = Plugin(trial)
    status = pytest.main([*OPTIONS.split(), "test_solution.py"], plugins=[plugin])
    if plugin.failure:
        raise plugin.failure
    if status or not plugin.passed:
        raise RuntimeError("the test did not run to its end")
