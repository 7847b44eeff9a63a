"""`aupair eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from aupair_dspy.cli import options as shared
from aupair_dspy.cli.output import evaluation_data, results_only, show, show_json
from aupair_dspy.model import Model


@click.command("eval", short_help="Score a saved run on new data or another model.")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("data")
@shared.model_options
@shared.cap_options()
@shared.fewer_option
@shared.domain_options
@shared.file_options
@shared.skip_option
@shared.threads_option
@shared.ray_option
@shared.json_option
@results_only
def command(run: Path, data: str, model: Model, n: int | None, as_json: bool, **given: Any) -> None:
    """Score the saved RUN on the labelled examples in DATA, against one call and best-of-n.

    Examples that the compile learnt from are left out, so its own file gives the held-out ones. The program, domain
    and model are those of the run, unless options change them. Run it again to resume.

    \b
      aupair eval runs/shop new_questions.csv
      aupair eval runs/shop questions.csv --model anthropic/claude-haiku-4-5
    """
    from aupair_dspy.workflow import SavedRun

    saved = SavedRun(run, model=model, options=given["options"], columns=given["columns"])
    saved.portfolio.n = n or saved.portfolio.n
    evaluation = saved.evaluate(
        saved.bench.reader.examples(data, split=given["split"], encoding=given["encoding"]),
        skip_bad=given["skip_bad"],
        ray=given["ray"],
        num_threads=given["threads"],
        max_calls=given["max_calls"],
        max_cost=given["max_cost"],
    )
    if as_json:
        show_json(evaluation_data(evaluation))
    else:
        show(evaluation)
