"""`aupair run`."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from aupair_dspy.cli import options as shared
from aupair_dspy.cli.answers import Table, record, write_json
from aupair_dspy.cli.messages import say
from aupair_dspy.cli.output import results, results_only, show, show_json
from aupair_dspy.model import Model

if TYPE_CHECKING:
    import dspy

    from aupair_dspy.workflow import Reply, SavedRun


@click.command("run", short_help="Answer a problem, or a file of them, from a saved run.")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("problem", required=False)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    callback=shared.assignments,
    metavar="NAME=VALUE",
    help="Another input of the problem. Repeatable.",
)
@click.option("--file", metavar="FILE", help="Answer every row of this file.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="With --file: write to this new .csv or .jsonl file.",
)
@shared.model_options
@shared.cap_options()
@shared.fewer_option
@shared.domain_options
@shared.file_options
@shared.threads_option
@shared.json_option
@results_only
def command(run: Path, problem: str | None, file: str | None, model: Model, as_json: bool, **given: Any) -> None:
    """Answer PROBLEM (or - for standard input), or each row of --file, with the saved RUN.

    The program, domain and model are those of the run, unless options change them. A file's answers come in its order
    as CSV, or with --json as JSON Lines. A row that fails gets an error and no answer, and the exit status is 1.

    \b
      aupair run runs/shop "Which city has the most customers?"
      aupair run runs/shop --file new_questions.csv --out answers.csv
      aupair run runs/tasks "Write add(a, b)." \\
          --input 'public_tests=["assert add(1, 2) == 3"]'
    """
    _require_one_source(problem, file, given["inputs"], given["out"])
    from aupair_dspy.workflow import SavedRun

    saved = SavedRun(run, model=model, options=given["options"], columns=given["columns"])
    saved.portfolio.n = given["n"] or saved.portfolio.n
    limits = {"num_threads": given["threads"], "max_calls": given["max_calls"], "max_cost": given["max_cost"]}
    if file is None:
        text = sys.stdin.read().strip() if problem == "-" else problem
        _answer_one(saved, saved.bench.reader.problem(text, given["inputs"]), as_json, limits)
        return
    problems = saved.bench.reader.problems(file, split=given["split"], encoding=given["encoding"])
    out = given["out"]
    with _created(out) if out else contextlib.nullcontext(results()) as stream:
        failed = _answer_file(saved, problems, stream, out.suffix.lower() == ".jsonl" if out else as_json, limits)
    if failed:
        raise click.ClickException(f"{failed} of {len(problems)} problems have an error in place of an answer.")


def _require_one_source(problem: str | None, file: str | None, inputs: dict[str, str], out: Path | None) -> None:
    if (file is None) == (problem is None and not inputs):
        raise click.UsageError("Give either one problem, or a file of them with --file.")
    if out is not None and (file is None or out.suffix.lower() not in (".csv", ".jsonl")):
        raise click.UsageError("--out goes with --file, and ends in .csv or .jsonl.")
    if problem is not None and len(problem.split()) == 1 and "." in problem and os.path.isfile(problem):  # noqa: PTH113 - Path raises on a long text
        raise click.UsageError(f"{problem} is a file. Answer its rows with --file, or pass its text as `- < FILE`.")


def _created(path: Path) -> TextIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without the byte-order mark, Excel reads CSV in the machine's old encoding.
        return path.open("x", encoding="utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8", newline="")
    except FileExistsError:
        raise click.ClickException(f"{path} exists already. Remove it, or give another --out.") from None


def _answer_one(saved: SavedRun, problem: dspy.Example, as_json: bool, limits: dict[str, Any]) -> None:
    from aupair_dspy.plain import as_text

    replies: list[Reply] = []
    saved.answer([problem], replies.append, **limits)
    [reply] = replies
    if reply.error is not None:
        raise reply.error
    found = record(saved.bench.reader.shown(problem), reply)
    if as_json:
        show_json(found)
        return
    answer = {name: as_text(value) for name, value in found["answer"].items() if name != "reasoning"}
    show(*(text if len(answer) == 1 else f"{name}: {text}" for name, text in answer.items()))
    standing = "Accepted" if found["accepted"] else f"Not verified; {found['agreement']:.0%} of attempts agreed"
    cost = "" if found["cost"] is None else f", ${found['cost']:.4f}"
    say(f"aupair: {standing} (attempts {found['attempts']}, calls {found['calls']}{cost}). {found['feedback']}".strip())


def _answer_file(
    saved: SavedRun, problems: list[dspy.Example], stream: TextIO, as_json: bool, limits: dict[str, Any]
) -> int:
    """Write a row for each problem, and return how many failed."""
    table = None if as_json else Table(stream, problems, saved.portfolio.plan.outputs or saved.portfolio.outputs)
    failed = 0

    def deliver(reply: Reply) -> None:
        nonlocal failed
        failed += reply.error is not None
        found = record(saved.bench.reader.shown(problems[reply.place]), reply)
        table.write(found) if table else write_json(stream, found)
        stream.flush()

    saved.answer(problems, deliver, **limits)
    return failed
