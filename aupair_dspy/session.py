"""Opens a paid run: its journal, account, progress and runner."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy.attempt import Program
from aupair_dspy.domain import Domain
from aupair_dspy.metric import MetricDomain
from aupair_dspy.plain import digest
from aupair_dspy.recipe import RETRIES, Recipe
from aupair_dspy.run import fingerprint, journal
from aupair_dspy.run.account import FIRST_WINDOW, Account
from aupair_dspy.run.gate import gating
from aupair_dspy.run.prices import bounded_tariff
from aupair_dspy.run.progress import Progress
from aupair_dspy.runner import Runner

Caps = tuple[int | None, float | None]
"""`max_calls` and `max_cost`."""


def describe(programs: Sequence[Program], domain: Domain) -> dict[str, Any]:
    """Fingerprint everything that decides an answer and its verdict."""
    models = [lm for program in programs for lm in program.models()]
    return fingerprint.of_models(models) | {
        "program": digest([program.fingerprint() for program in programs]),
        "metric or verifier" if isinstance(domain, MetricDomain) else "domain": digest(fingerprint.of_object(domain)),
    }


@contextmanager
def running(
    programs: Sequence[Program],
    domain: Domain,
    recipe: Recipe,
    *,
    path: Path | None,
    header: Mapping[str, Any],
    caps: Caps,
    threads: int,
    seed: int = 0,
    expected_calls: int,
) -> Iterator[Runner]:
    """Yield a runner for the first of `programs`. On Ctrl-C, nothing more is sent and the user is told how to go on."""
    max_calls, max_cost = caps
    if max_cost is not None:
        for lm in (lm for program in programs for lm in program.models()):
            bounded_tariff(lm, recipe.prices)
    with journal.opened(path, header) as record:
        account = Account(max_calls or math.inf, max_cost, recipe.prices, record, retries=RETRIES, window=FIRST_WINDOW)
        account.widest = threads
        account.closed = dspy.settings.get("aupair_cancelled") or account.closed
        progress = Progress(account, expected_calls, visible=recipe.progress)
        try:
            with progress.shown(), gating(aupair_tab=None):
                yield Runner(programs[0], domain, account, progress, threads=threads, seed=seed)
        except (KeyboardInterrupt, dspy.LMError) as error:
            advice = (
                f"Stopped after {account.calls} calls. Run the same thing again to go on from {path.parent}."
                if path
                else f"Stopped after {account.calls} calls. With run_dir=..., a run goes on from where it stopped."
            )
            error.add_note(advice)
            if isinstance(error, KeyboardInterrupt) and recipe.progress:
                print(f"aupair: {advice}", file=sys.stderr)
            raise
        finally:
            account.closed.set()
