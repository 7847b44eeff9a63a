"""The command `aupair repair`."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import click

from aupair_dspy.cli.messages import say, worded
from aupair_dspy.cli.options import COUNT, json_option, make_lm, model_options
from aupair_dspy.cli.output import results, results_only, show, show_json

if TYPE_CHECKING:
    from aupair_dspy.model import Model

    from .project.fixing import RepairResult


@click.command("repair")
@click.argument("file")
@click.option("--tests", multiple=True, metavar="PATH", help="A test file, folder or pytest id. Repeatable. [all]")
@click.option("--apply", is_flag=True, help="Also write the fix to FILE.")
@click.option("--repo", metavar="DIR", help="The project's top folder. [the nearest above FILE]")
@click.option("--python", metavar="PATH", help="The project's interpreter. [its virtual environment]")
@click.option("--test-command", metavar="COMMAND", help="What runs the tests. [pytest, or else unittest]")
@click.option("--timeout", type=float, default=10.0, metavar="SECONDS", help="The limit for one test. [10]")
@click.option("--function", metavar="NAME", help="The function or class to fix. [found from the tests]")
@click.option("--portfolio", metavar="PATH", help="A saved portfolio, or the folder of a run.")
@click.option("-n", "--n", type=COUNT, metavar="N", help="The most attempts. [the portfolio's, or 8]")
@model_options
@json_option
@results_only
def repair(*, model: Model, apply: bool, as_json: bool, **options: Any) -> None:
    """Fix a Python file so that its failing tests pass, and print the diff.

    The tests run in a sandbox, on a copy of the project. A fix may not edit them or break one that passed.

    \b
      aupair repair shop/cart.py --tests tests/test_cart.py --model openai/gpt-4o-mini
      aupair repair shop/cart.py --tests tests/test_cart.py --model openai/gpt-4o-mini | git apply
      aupair repair shop/cart.py --portfolio runs/mbpp --model openai/gpt-4o-mini --apply
    """
    import dspy

    from .project import fixing

    logging.getLogger(fixing.__package__).setLevel(logging.INFO)
    lm = make_lm(model)
    with dspy.context(lm=lm):
        result = fixing.repair(**options, prices=model.prices(lm))
    applied = False
    try:
        if result.patch and apply:
            result.patch.apply()
            applied = True
    finally:  # A fix that cannot be written has still been paid for.
        _print(result, applied=applied, as_json=as_json)
    calls, cost = result.outcome.calls, result.outcome.cost
    spent = f"{calls} call{'s' * (calls != 1)}" + (f", ${cost:.4f}" if cost else "")
    if result.patch is None:
        raise click.ClickException(
            worded(
                f"No attempt passed ({spent}). The best one: {result.feedback}\n"
                "Try a higher -n, a stronger model, or --function to say where the bug is."
            )
        )
    if result.unrelated:
        say(f"aupair: Still failing, for a reason outside the file: {', '.join(result.unrelated)}")
    say(f"aupair: {'Wrote' if applied else 'Found'} a fix for {result.patch.name} ({spent}).")


def _print(result: RepairResult, *, applied: bool, as_json: bool) -> None:
    diff = result.patch.diff if result.patch else b""
    if as_json:
        data = {
            "fixed": result.patch is not None,
            "applied": applied,
            "diff": diff.decode(errors="backslashreplace") or None,
            "feedback": result.feedback,
            "failing": result.failing,
            "unrelated": result.unrelated,
        }
        outcome = result.outcome
        show_json(data | {"attempts": len(outcome.attempts), "calls": outcome.calls, "cost": outcome.cost})
    elif diff and results().isatty():
        show(diff.decode(errors="backslashreplace").removesuffix("\n"))
    else:
        click.echo(diff, results(), nl=False)
