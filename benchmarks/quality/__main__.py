"""python -m benchmarks.quality MODEL DATA_FOLDER [TASKS...]"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import dspy

from aupair_dspy import AuPairError
from benchmarks.quality import study, summary, tables
from benchmarks.quality.methods import METHODS
from benchmarks.quality.models import EMBEDDED
from benchmarks.quality.setting import Setting, Sizes
from benchmarks.quality.tasks import DATABASES, TASKS

_FOLDER = click.Path(file_okay=False, path_type=Path)
_COUNT = click.IntRange(min=1)
_DATABASE = click.Choice([name for names in DATABASES.values() for name in names])


@click.command(context_settings={"show_default": True, "max_content_width": 120})
@click.argument("model")
@click.argument("data_folder", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@click.argument("tasks", nargs=-1, type=click.Choice([*TASKS, "dev"]))
@click.option("--method", "-m", "methods", multiple=True, type=click.Choice(list(METHODS)), help="Only these.")
@click.option("--database", "-d", "databases", multiple=True, type=_DATABASE, help="Only these, in the SQL tasks.")
@click.option("--redo", is_flag=True, help="Measure the chosen methods again, paying only for requests that changed.")
@click.option("--tables", "only_tables", is_flag=True, help="Only render the model's summaries. It needs no data.")
@click.option("--runs", type=_FOLDER, default="runs/quality", help="For the cache, portfolios and journals.")
@click.option("--results", type=_FOLDER, default=Path(__file__).parent / "results", help="For summaries and plots.")
@click.option("--threads", type=_COUNT, default=Setting.threads, help="Requests at once on each database.")
@click.option("--second-model", help="The model that pairs are transferred to; 135M for the embedded ones.")
@click.option("--reflection-model", help="The model that writes GEPA's instructions; by default MODEL.")
@click.option("--n", type=click.Choice([2, 4, 8, 16]), default=Sizes.n, help="The most attempts on a problem.")
@click.option("--budget", type=_COUNT, default=Sizes.budget, help="The compile calls of each optimizer.")
@click.option("--paper-budget", type=_COUNT, default=Sizes.paper_budget, help="Those of the paper's recipe.")
@click.option("--paper-k", type=_COUNT, default=Sizes.paper_k, help="The most pairs in one of its mining prompts.")
@click.option("--limit", type=_COUNT, help="About the most problems in a set, for a quick trial.")
def main(data_folder: Path | None, tasks: tuple[str, ...], only_tables: bool, **options: Any) -> None:
    """Compare AuPair with other methods on public data. Run it again to resume.

    MODEL is 135M, 360M or 1.7B for the embedded model, or a litellm name. DATA_FOLDER holds spider/, mbpp/ and
    humanevalfix/. The tasks are sql and code by default; dev is dev-sql and dev-code, other problems to tune on.

    bootstrap and gepa run on SQL only. paper, other-databases and the two on the second model run on one database:
    soccer_2, or flight_1 in dev-sql. Runs with other sizes (--n and below) keep their own summaries.
    """
    chosen = {name: options.pop(name) for name in ("methods", "databases", "redo")}
    sizes = Sizes(**{name: options.pop(name) for name in vars(Sizes())})
    if options["model"] in EMBEDDED[1:]:
        options["second_model"] = options["second_model"] or EMBEDDED[0]
    setting = Setting(sizes=sizes, **options)
    names = [name for task in tasks for name in (TASKS[2:] if task == "dev" else [task])]
    if only_tables:
        if not _render(setting, names or TASKS):
            raise click.ClickException(f"{setting.results} has no summary for {setting.label}. Run without --tables.")
        return
    if data_folder is None:
        raise click.UsageError("Give the DATA_FOLDER, or --tables.")
    if chosen["redo"] and not chosen["methods"]:
        raise click.UsageError("--redo drops figures, so name each method to measure again with --method.")
    try:
        study.run(setting, data_folder, names or TASKS[:2], **chosen)
    except (AuPairError, dspy.LMError) as error:
        raise click.ClickException(str(error)) from error
    _render(setting, names or TASKS[:2])


def _render(setting: Setting, tasks: Sequence[str]) -> bool:
    """Print the tables, and write them and the plots beside the summaries. Return whether there are any."""
    files = [file for task in tasks if (file := setting.summary_file(task)).exists()]
    for file in files:
        state = summary.read(file)
        text = tables.markdown(state)
        file.with_suffix(".md").write_text(text, encoding="utf-8")
        tables.plot(state, file.with_suffix(".svg"))
        click.echo(text)
    return bool(files)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    study.logger.setLevel(logging.INFO)
    logging.getLogger("dspy.clients.lm").setLevel(logging.ERROR)  # A small model's replies are often cut off.
    main()
