"""`aupair estimate`."""

from __future__ import annotations

from typing import Any

import click

from aupair_dspy.cli.options import json_option
from aupair_dspy.cli.output import estimate_data, in_options, results_only, show, show_json
from aupair_dspy.cli.setting import Setting, setting_options, sizes, sizes_data


@click.command("estimate", short_help="Check the data and say what a compile would cost.")
@setting_options
@click.option("--out", hidden=True, expose_value=False)  # So that a compile's arguments can be pasted as they are.
@json_option
@results_only
def command(as_json: bool, **setting: Any) -> None:
    """Check DATA and say what `aupair compile` would cost with the same arguments. No model is called.

    \b
      aupair estimate sql questions.csv --database shop.db \\
          --model openai/gpt-4o-mini
    """
    bench, study = Setting(**setting).prepare()
    with bench.in_use():
        estimate = study.estimate()
    if as_json:
        show_json({"examples": sizes_data(study), **estimate_data(estimate)})
    else:
        show(sizes(study), in_options(estimate))
