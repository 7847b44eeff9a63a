"""`aupair compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from aupair_dspy.cli.messages import say
from aupair_dspy.cli.options import json_option
from aupair_dspy.cli.output import compiled_data, estimate_data, in_options, results_only, show, show_json
from aupair_dspy.cli.setting import Setting, setting_options, sizes, sizes_data


@click.command("compile", short_help="Compile on a file of examples, evaluate, and save the run.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where the run is kept.  [default: runs/ and the name of DATA]",
)
@setting_options
@json_option
@results_only
def command(out: Path | None, as_json: bool, **setting: Any) -> None:
    """Check DATA, hold some of it out, compile on the rest, evaluate, and write the portfolio and the report.

    DOMAIN is sql, code, or module:name of your own domain or DSPy metric. DATA is a CSV, TSV, JSON, JSON Lines or
    Parquet file, or a hub name. The caps cover the whole command, across resumes. Run it again to resume, or with a
    higher cap to go on; nothing is paid for twice.

    \b
      aupair compile sql questions.csv --database shop.db \\
          --model openai/gpt-4o-mini --max-cost 2 --out runs/shop
      aupair compile code tasks.jsonl --model anthropic/claude-haiku-4-5
      aupair compile my_task:metric data.csv --program my_task:program \\
          --model hosted_vllm/my-model --api-base http://localhost:8000/v1
    """
    from aupair_dspy.run.cluster import connected
    from aupair_dspy.workflow import compile_run

    out = (out or Path("runs", Path(setting["data"]).stem)).expanduser()
    with connected(setting["ray"]):  # One connection for every step, so that the workers stay warm.
        bench, study = Setting(**setting).prepare()
        with bench.in_use():
            estimate = study.estimate()
        say(f"{sizes(study)}\n{estimate}\n")
        done = compile_run(bench, study, out)
    files = {"run": out, "portfolio": done.portfolio_file, "report": done.report_file}
    if as_json:
        found = compiled_data(done.portfolio, done.evaluation)
        paths = {name: path.absolute() for name, path in files.items()}
        show_json(
            {
                **paths,
                "examples": sizes_data(study),
                "estimate": estimate_data(estimate),
                **found,
                "spent": done.spent._asdict(),
            }
        )
    else:
        cost = "" if done.spent.cost is None else f" and ${done.spent.cost:.4f}"
        ending = f"In all: {done.spent.calls} calls{cost}.\nPortfolio: {files['portfolio']}\nReport: {files['report']}"
        show(in_options(done.portfolio.summary), done.evaluation, ending)
