"""Options that several commands share. Commands of other packages may use them too."""

from __future__ import annotations

import dataclasses
import functools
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
        click.option("--temperature", "model_temperature", type=float, metavar="T", help="For first attempts."),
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
