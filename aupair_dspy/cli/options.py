"""Options that several commands share. Commands of other packages may use them too."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from aupair_dspy.model import Model

if TYPE_CHECKING:
    import dspy

Command = Callable[..., Any]
COUNT = click.IntRange(min=1)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
threads_option = click.option(
    "--threads", type=COUNT, default=16, metavar="N", show_default=True, help="The most requests at once."
)


def _price(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        read, written = map(float, text.split(","))
    except ValueError:
        read = written = math.nan
    if not (0 <= read < math.inf and 0 <= written < math.inf):
        raise click.BadParameter("Give dollars for a million input and output tokens, such as 0.5,1.5.")
    return read, written


def _finite(context: click.Context, parameter: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 <= number < math.inf:
        raise click.BadParameter("Give a number of at least 0.")
    return number


def assignments(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """Read a repeated option of the form NAME=VALUE."""
    parts = [text.partition("=") for text in texts]
    if not all(name and equals for name, equals, _ in parts):
        raise click.BadParameter(f"Write it as {parameter.metavar}.")
    return {name: value for name, _, value in parts}


def stacked(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that adds the options in this order."""
    return lambda command: functools.reduce(lambda done, option: option(done), reversed(options), command)


def model_options(command: Command) -> Command:
    """Add `--model` and its settings. The command gets them as one argument, `model: Model`."""

    @stacked(
        click.option(
            "--model", "model_name", metavar="NAME", help="Any litellm model, or `local` for the embedded one."
        ),
        click.option("--api-base", "model_api_base", metavar="URL", help="The address of your own model server."),
        click.option("--max-tokens", "model_max_tokens", type=COUNT, metavar="N", help="The longest reply."),
        click.option(
            "--temperature", "model_temperature", type=float, callback=_finite, metavar="T", help="For first attempts."
        ),
        click.option(
            "--price",
            "model_price",
            callback=_price,
            metavar="IN,OUT",
            help="Dollars a million tokens, in place of litellm's.",
        ),
    )
    @functools.wraps(command)
    def with_model(*args: Any, **options: Any) -> Any:
        model = Model(**{field.name: options.pop(f"model_{field.name}") for field in dataclasses.fields(Model)})
        return command(*args, model=model, **options)

    return with_model


def make_lm(model: Model) -> dspy.LM:
    """Return the model that `model_options` chose. `model.prices(lm)` gives its `Recipe.prices`."""
    return model.lm()


def cap_options(max_calls: int | None = None) -> Callable[[Command], Command]:
    """Add `--max-cost` and `--max-calls`."""
    return stacked(
        click.option("--max-cost", type=float, callback=_finite, metavar="DOLLARS", help="A hard cap on money."),
        click.option(
            "--max-calls", type=COUNT, default=max_calls, show_default=True, metavar="N", help="A hard cap on requests."
        ),
    )


def domain_options(command: Command) -> Command:
    """Add `--database` and `--set`. The command gets them as one argument, `options`."""

    @click.option("--database", metavar="PATH|URL", help="The database, for a domain that takes one.")
    @click.option(
        "--set",
        "settings",
        multiple=True,
        callback=assignments,
        metavar="OPTION=VALUE",
        help="An option of the domain, as JSON or plain text. Repeatable.",
    )
    @functools.wraps(command)
    def with_options(*args: Any, database: str | None, settings: dict[str, str], **others: Any) -> Any:
        options = {name.replace("-", "_"): _value(text) for name, text in settings.items()}
        return command(*args, options=options | ({} if database is None else {"database": database}), **others)

    return with_options


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


file_options = stacked(
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=assignments,
        metavar="FIELD=COLUMN",
        help="What the file calls a field. Repeatable.",
    ),
    click.option("--split", metavar="NAME", help="Which split of a data set to read."),
    click.option("--encoding", default="utf-8", show_default=True, metavar="NAME", help="Of a text file."),
)
ray_option = click.option("--ray", metavar="ADDRESS", help="Score on this Ray cluster: HOST:PORT, ray://... or auto.")
skip_option = click.option("--skip-bad", is_flag=True, help="Go on without examples that cannot be scored.")
fewer_option = click.option(
    "-n", type=COUNT, metavar="N", help="The most attempts on a problem; by default as compiled."
)
