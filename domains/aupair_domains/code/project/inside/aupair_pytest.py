"""The pytest plugin that takes notes."""

from __future__ import annotations

import os
from collections.abc import Generator
from glob import glob
from typing import Any

import pytest
from aupair_notes import SPEC, note, recorder  # type: ignore[import-not-found]

recorder.allow(3 * SPEC["timeout"])  # For conftest.py, which may be the first to import the file.


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    """Run every test in this process, to the end, whatever the project's settings say."""
    os.environ.pop("PYTEST_PLUGINS", None)  # A pytest that a test starts is not ours to follow.
    vars(config.option).update(
        maxfail=0, continue_on_collection_errors=True, tbstyle="short", showlocals=False, dist="no", numprocesses=0
    )
    if SPEC["everything"]:
        root = config.rootpath
        named = [path for part in config.getini("testpaths") for path in sorted(glob(str(root / part), recursive=True))]  # noqa: PTH207
        config.args = named or [str(config.invocation_params.dir)]
        config.option.keyword = ""


def pytest_collectstart() -> None:
    recorder.allow(3 * SPEC["timeout"])


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        note(test=report.nodeid, outcome=report.outcome, text=report.longreprtext[-20_000:], group=True)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: Any) -> Generator[None, None, None]:
    recorder.start(item.nodeid)
    yield
    recorder.finish(getattr(item, "function", None))
    if recorder.hopeless:
        item.session.shouldstop = "a test ran past its time limit"


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed or report.skipped:
        recorder.report(report.outcome, report.longreprtext)
    elif report.passed and report.when == "call" and not hasattr(report, "context"):  # Subtests have a context.
        recorder.report("passed")


def pytest_sessionfinish() -> None:
    recorder.allow(0)
