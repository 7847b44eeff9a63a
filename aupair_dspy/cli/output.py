"""Results on standard output, as text or as JSON."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from aupair_dspy.cli.messages import inert

if TYPE_CHECKING:
    from aupair_dspy.evaluation import Evaluation
    from aupair_dspy.portfolio import Portfolio


def show(*parts: object) -> None:
    """Print paragraphs. Models and users wrote some of their text, so none of it may steer the terminal."""
    click.echo(inert("\n\n".join(filter(None, map(str, parts)))))


def show_json(data: Any) -> None:
    """Print one line of JSON, in ASCII."""
    from aupair_dspy.plain import plain

    click.echo(json.dumps(plain(data)))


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
