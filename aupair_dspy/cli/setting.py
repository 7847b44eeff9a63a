"""The arguments that `estimate` and `compile` share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from aupair_dspy.cli import options as shared
from aupair_dspy.model import Model

if TYPE_CHECKING:
    from aupair_dspy.workflow import Study, Workbench

setting_options = shared.stacked(
    click.argument("domain"),
    click.argument("data"),
    shared.model_options,
    shared.cap_options(max_calls=2000),
    click.option(
        "-n", type=shared.COUNT, default=8, show_default=True, metavar="N", help="The most attempts on a problem."
    ),
    click.option(
        "--hold-out", type=float, metavar="SHARE|N", help="Examples kept for evaluation.  [default: 0.3, up to 100]"
    ),
    shared.domain_options,
    click.option("--program", metavar="MODULE:NAME", help="Your DSPy program, or a signature such as 'text -> label'."),
    click.option("--predictor", metavar="NAME", help="Which of its predictors is shown the examples."),
    click.option("--verifier", metavar="MODULE:NAME", help="With a metric: picks an answer without its label."),
    click.option("--input-column", "inputs", multiple=True, metavar="NAME", help="One more input. Repeatable."),
    shared.file_options,
    shared.skip_option,
    click.option(
        "--recipe", type=click.Choice(["auto", "paper"]), default="auto", show_default=True, help="The method."
    ),
    click.option(
        "--pairs", type=click.Path(path_type=Path), metavar="RUN", help="Use this run's pairs, and mine none."
    ),
    click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Seeds every choice."),
    shared.threads_option,
    shared.ray_option,
)


@dataclass(frozen=True)
class Setting:
    """The values of `setting_options`."""

    domain: str
    data: str
    model: Model
    max_cost: float | None
    max_calls: int
    n: int
    hold_out: float | None
    options: dict[str, Any]
    program: str | None
    predictor: str | None
    verifier: str | None
    inputs: tuple[str, ...]
    columns: dict[str, str]
    split: str | None
    encoding: str
    skip_bad: bool
    recipe: Literal["auto", "paper"]
    pairs: Path | None
    seed: int
    threads: int
    ray: str | None

    def prepare(self) -> tuple[Workbench, Study]:
        """Build the program, read the data and check it all. No model is called."""
        from aupair_dspy import AuPair, Recipe
        from aupair_dspy.workflow import Blueprint, Study, Workbench

        names = ("domain", "options", "program", "verifier", "model", "inputs", "columns")
        bench = Workbench(Blueprint(**{name: getattr(self, name) for name in names}))
        examples = bench.reader.examples(self.data, split=self.split, encoding=self.encoding)
        optimizer = AuPair(
            bench.domain,
            n=self.n,
            recipe=Recipe(method=self.recipe, skip_bad_examples=self.skip_bad, prices=bench.prices, ray=self.ray),
            max_calls=self.max_calls,
            max_cost=self.max_cost,
            num_threads=self.threads,
            seed=self.seed,
        )
        with bench.in_use():
            return bench, Study(
                optimizer, bench.program, examples, hold_out=self.hold_out, predictor=self.predictor, pairs=self.pairs
            )


def sizes(study: Study) -> str:
    """Say how the examples are shared out."""
    return f"{len(study.trainset)} examples to compile on, and {len(study.held_out)} held out."


def sizes_data(study: Study) -> dict[str, int]:
    """Return the same as JSON data."""
    return {"train": len(study.trainset), "held_out": len(study.held_out)}
