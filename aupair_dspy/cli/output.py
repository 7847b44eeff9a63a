"""Results on standard output, as text or as JSON."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TextIO

import click

from aupair_dspy.cli.messages import inert, worded

if TYPE_CHECKING:
    from aupair_dspy.estimate import Estimate, Forecast
    from aupair_dspy.evaluation import Evaluation
    from aupair_dspy.portfolio import Portfolio

_RESULTS = "aupair.results"


def results_only(command: Callable[..., None]) -> Callable[..., None]:
    """Keep standard output for `results()`. What a user's program or a library prints goes to standard error."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        click.get_current_context().meta[_RESULTS] = sys.stdout
        with contextlib.redirect_stdout(sys.stderr):
            command(**options)

    return guarded


def results() -> TextIO:
    """Return the real standard output."""
    stream: TextIO = click.get_current_context().meta.get(_RESULTS) or sys.stdout
    return stream


def show(*parts: object) -> None:
    """Print paragraphs. Models and users wrote some of their text, so none of it may steer the terminal."""
    click.echo(inert("\n\n".join(filter(None, (str(part or "") for part in parts)))), results())


def show_json(data: Any) -> None:
    """Print one line of JSON, in ASCII."""
    from aupair_dspy.plain import plain

    click.echo(json.dumps(plain(data)), results())


def in_options(result: object) -> str:
    """Return a summary or a table whose advice names the commands' options."""
    return worded(str(result or ""))


def evaluation_data(evaluation: Evaluation) -> dict[str, Any]:
    """Return the held-out table as JSON data."""
    ours = evaluation.aupair
    figures = ("n", "accuracy", "score", "ceiling", "calls", "tokens", "cost")
    rows = {"one_call": evaluation.one_call, "best_of_n": evaluation.best_of_n, "aupair": ours}
    return {
        "problems": len(ours.scores),
        "held_out": evaluation.held_out,
        **{name: {figure: getattr(row, figure) for figure in figures} for name, row in rows.items()},
        "accuracy_lead": {name: ours.lead(row)._asdict() for name, row in rows.items() if name != "aupair"},
        "notes": evaluation.notes,
    }


def compiled_data(portfolio: Portfolio, evaluation: Evaluation | None) -> dict[str, Any]:
    """Return what a compile chose and how that did, as JSON data."""
    return {
        "moves": [str(move) for move in portfolio.moves],
        "pairs": [{"problem": pair.text, "guess": pair.guess, "fix": pair.fix} for pair in portfolio.pairs],
        "summary": portfolio.summary,
        "evaluation": evaluation and evaluation_data(evaluation),
    }


def estimate_data(estimate: Estimate) -> dict[str, Any]:
    """Return an estimate as JSON data."""

    def named(forecast: Forecast) -> dict[str, Any]:
        return {name: spend._asdict() for name, spend in forecast._asdict().items()}

    return {
        "phases": {name: named(forecast) for name, forecast in estimate.phases.items()},
        "total": named(estimate.total),
        "question": {n: named(forecast) for n, forecast in estimate.question.items()},
    }
