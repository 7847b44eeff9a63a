"""`aupair demo`."""

from __future__ import annotations

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from aupair_dspy.cli.messages import say
from aupair_dspy.cli.options import COUNT, json_option, model_options
from aupair_dspy.cli.output import compiled_data, in_options, results_only, show, show_json
from aupair_dspy.errors import SetupError
from aupair_dspy.model import Model
from aupair_dspy.profile import profiles

if TYPE_CHECKING:
    import dspy

    from aupair_dspy.portfolio import Portfolio

DOMAIN, N, MAX_CALLS = "sql", 3, 150
LOCAL_REPLY = 128
"""Tokens. The demos' answers are shorter, and a small model that rambles on would hold up its whole batch."""
_WIDTH = 100


@click.command("demo", short_help="See it work on bundled problems, with no key.")
@click.argument("domain", default=DOMAIN)
@click.option("-n", type=COUNT, default=N, metavar="N", show_default=True, help="The most attempts on a problem.")
@click.option("--max-calls", type=COUNT, default=MAX_CALLS, metavar="N", show_default=True, help="For the compile.")
@click.option("--examples", type=COUNT, metavar="N", help="Use only N problems to compile on, and N held out.")
@model_options
@json_option
@results_only
def command(domain: str, n: int, max_calls: int, examples: int | None, model: Model, as_json: bool) -> None:
    """Compile on the bundled problems of DOMAIN (code or sql), and print the pairs and the held-out scores.

    With no --model it runs a small model on your CPU, which is downloaded once (720 MB).

    \b
      aupair demo
      aupair demo code --model openai/gpt-4o-mini
    """
    demos = {name: profile.demo for name, profile in profiles().items() if profile.demo}
    if domain not in demos:
        raise SetupError(f"There is no demo {domain!r}. Those installed are: {', '.join(sorted(demos))}.")
    import dspy

    from aupair_dspy import AuPair, Recipe

    model = replace(model, name=model.name or "local")
    if model.is_local:
        model = replace(model, max_tokens=model.max_tokens or LOCAL_REPLY)
    lm = model.lm()
    program, judge, train, held_out = pkgutil.resolve_name(demos[domain])()
    train, held_out = _spread(train, examples), _spread(held_out, examples)
    say(f"aupair: Compiling on {len(train)} {domain} problems with {lm.model}; {len(held_out)} more are held out.")
    with dspy.context(lm=lm):
        optimizer = AuPair(judge, n=n, max_calls=max_calls, recipe=Recipe(prices=model.prices(lm)))
        portfolio = optimizer.compile(program, trainset=train)
        evaluation = portfolio.evaluate(held_out)
    if as_json:
        show_json(compiled_data(portfolio, evaluation))
    else:
        show(in_options(portfolio.summary), _pairs(portfolio), evaluation)


def _spread(examples: Sequence[dspy.Example], count: int | None) -> list[dspy.Example]:
    """Return `count` examples from all over the list, which is sorted by topic."""
    count = min(count or len(examples), len(examples))
    return [examples[place * len(examples) // count] for place in range(count)]


def _pairs(portfolio: Portfolio) -> str:
    from aupair_dspy.moves import shorten
    from aupair_dspy.plain import as_text

    def line(fields: Mapping[str, Any]) -> str:
        return shorten(" ".join(as_text(value) for name, value in fields.items() if name != "reasoning"), _WIDTH)

    mined = len(portfolio.candidates)
    if not mined:
        return ""  # The summary says why.
    none = f"No pair earned a place. For a look at them, here are the first of the {mined} that were mined:"
    lines = [f"The chosen pairs, of {mined} that were mined:" if portfolio.pairs else none]
    for place, pair in enumerate(portfolio.pairs or portfolio.candidates[:2], start=1):
        lines += [f"{place:>2}. {shorten(pair.text, _WIDTH)}", f"    guess: {line(pair.guess)}"]
        lines.append(f"    fix:   {line(pair.fix)}")
    return "\n".join(lines)
