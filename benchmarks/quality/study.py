"""Runs each method on each case, and adds its figures to the task's summary as soon as it has them."""

import json
import logging
import shutil
import time
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import dspy
from filelock import FileLock

from aupair_dspy import DataError, Portfolio, SetupError
from benchmarks.quality import summary, tasks
from benchmarks.quality.methods import METHODS, NEAREST
from benchmarks.quality.models import Meter, SharedCache
from benchmarks.quality.setting import Setting, Work
from benchmarks.quality.tasks import Case

logger = logging.getLogger(__name__)


def run(
    setting: Setting,
    data: Path,
    names: Sequence[str],
    *,
    methods: Collection[str] = (),
    databases: Collection[str] = (),
    redo: bool = False,
) -> None:
    """Measure what the summaries of these tasks lack, the most important first.

    Args:
        methods: Only these methods; by default all.
        databases: Only these of the SQL tasks' databases; by default all.
        redo: Measure them again. Only requests that have changed are paid for.
    """
    cases = {task: tasks.load(task, data, setting.sizes.limit) for task in names}
    units = [
        (task, case, name)
        for task in cases
        for name, method in METHODS.items()
        if name in (methods or METHODS)
        for case in cases[task]
        if method.applies(setting, case, first=case is cases[task][0])
        and (case.kind != "sql" or not databases or case.name in databases)
    ]
    if not units:
        raise SetupError("None of these methods runs on these tasks and databases. See --help for where each runs.")
    dspy.cache = SharedCache(setting.runs / "cache")
    # All at once, so that the same command without `redo` resumes an interrupted one.
    for task, case, name in units if redo else ():
        _empty(_folder(setting, task, case, name))
        _record(setting, task, case, name, dict.fromkeys(case.tests))

    def work_on(task: str, case: Case) -> None:
        for name in (name for _, found, name in units if found is case):
            _measure(setting, task, case, name)

    # The optimizers print a great deal.
    with (setting.runs / "log.txt").open("a", encoding="utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        for task in cases:
            with ThreadPool(len(cases[task])) as pool:  # GEPA asks little at once, so databases run side by side.
                list(pool.imap_unordered(partial(work_on, task), cases[task]))


def _measure(setting: Setting, task: str, case: Case, name: str) -> None:
    method, done = METHODS[name], summary.read(setting.summary_file(task))["sets"]
    waiting = [test for test in case.tests if name not in done.get(test, {}).get("methods", {})]
    if not waiting:
        return
    if method.needs:
        _compiled(setting, task, case, method.needs)
    portfolio, spent = _compiled(setting, task, case, name)
    for test in waiting:
        logger.info("%s, %s: testing %s", task, test, name)
        started, examples = time.monotonic(), tasks.flat(case.tests[test])
        with dspy.context(lm=_model(setting, case, name)):
            evaluation = portfolio.evaluate(examples, num_threads=setting.threads)
        curve = evaluation.curves["AuPair"]
        if len(curve[-1].scores) != len(examples):
            raise DataError(f"{name} was not tested on every problem of {test}. {' '.join(evaluation.notes)}")
        facts = vars(setting) | vars(setting.sizes) | {"nearest": NEAREST[case.kind]}
        note = method.note.format_map(facts | {"reflection_model": setting.reflection_model or setting.model})
        _record(setting, task, case, name, {test: {"note": note, **spent, "n": summary.points(curve)}})
        accuracies = " ".join(f"{result.accuracy:.1%}" for result in curve)
        logger.info("%s, %s: %s has %s (%.0f s)", task, test, name, accuracies, time.monotonic() - started)


def _compiled(setting: Setting, task: str, case: Case, name: str) -> tuple[Portfolio, dict[str, Any]]:
    """Return a method's portfolio, ready to test, and what its compile spent. It is compiled unless it was saved."""
    folder = _folder(setting, task, case, name)
    saved, receipt = folder / "portfolio.json", folder / "spent.json"
    if not receipt.exists():
        logger.info("%s, %s: compiling %s", task, case.name, name)
        # An unfinished compile resumes from the cache and not from its journal, so that the meter sees all of it.
        _empty(folder)
        meter = Meter()
        with dspy.context(lm=_model(setting, case, name), callbacks=[meter]):
            METHODS[name].build(Work(setting, case, folder, meter)).save(saved)
        summary.write(receipt, {"compile_calls": meter.calls, "compile_tokens": meter.tokens})
    portfolio = Portfolio(case.program(), case.exact)
    portfolio.load(saved)
    portfolio.n, portfolio.run_dir = setting.sizes.n, folder
    return portfolio, json.loads(receipt.read_bytes())


def _record(setting: Setting, task: str, case: Case, name: str, figures: dict[str, Any]) -> None:
    """Set a method's figures on some test sets, or remove those that are `None`."""
    with FileLock(setting.runs / "summaries.lock"):  # Other methods may be running in another process.
        state = summary.read(setting.summary_file(task))
        for test, figure in figures.items():
            entry = state["sets"].setdefault(test, {"train": len(case.train), "methods": {}})
            entry["groups"] = " ".join(str(len(group)) for group in case.tests[test])
            found = entry["methods"] | {name: figure}
            entry["methods"] = {method: found[method] for method in METHODS if found.get(method)}
        summary.write(setting.summary_file(task), {"task": task, "model": setting.label, "sets": state["sets"]})


def _model(setting: Setting, case: Case, name: str) -> dspy.LM:
    return setting.connect((METHODS[name].second_model and setting.second_model) or setting.model, case.kind)


def _folder(setting: Setting, task: str, case: Case, name: str) -> Path:
    return setting.runs / setting.label / task / case.name / name


def _empty(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
