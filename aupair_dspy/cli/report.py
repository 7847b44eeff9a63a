"""`aupair report`."""

from __future__ import annotations

from pathlib import Path

import click

from aupair_dspy.cli.options import json_option
from aupair_dspy.cli.output import results_only, show, show_json


@click.command("report", short_help="Write the HTML report of a finished or stopped run.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to write it.  [default: report.html in RUN]",
)
@json_option
@results_only
def command(run: Path, out: Path | None, as_json: bool) -> None:
    """Write one HTML file that explains RUN, be it finished, capped or interrupted, and print its path.

    \b
      aupair report runs/shop
      aupair report runs/shop --out shop.html
    """
    from aupair_dspy.report import Report

    written = Report(run).save(out)
    if as_json:
        show_json({"report": written.absolute()})
    else:
        show(written)
