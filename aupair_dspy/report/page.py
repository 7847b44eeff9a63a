"""Fills the templates, within a size that does not depend on the run's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
from markupsafe import Markup

from aupair_dspy.report import charts, failures, text
from aupair_dspy.report.choices import changes, choices
from aupair_dspy.report.folder import Run
from aupair_dspy.report.grid import Grid
from aupair_dspy.report.ledger import Spend
from aupair_dspy.report.scores import Scores, standing


def render(run: Run) -> str:
    """Return the page."""
    grid, leading = Grid.of(run), run.leading
    page = _templates().get_template("report.html")
    return page.render(
        run=run,
        leading=leading,
        scores=leading and Scores.of(leading.evaluation),
        grid=grid,
        choices=choices(run, grid),
        failures=failures.in_evaluation(leading) if leading else failures.in_compile(run),
        total=Spend.total(ledger.spend for ledger in (run.ledger, *run.evaluating.values())),
    )


def within(items: Iterable[Any], part: Callable[[Any], Markup], kilobytes: int) -> list[Markup]:
    """Render items in order until the next would pass the size, which is counted after escaping."""
    parts, left = [], 1000 * kilobytes
    for item in items:
        rendered = part(item)
        left -= len(rendered.encode())
        if left < 0:
            break
        parts.append(rendered)
    return parts


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else text.visible(str(value))


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"charts": charts, "changes": changes, "standing": standing, "scored": Scores.of}
    templates.filters |= {
        "clip": text.clip,
        "counted": text.counted,
        "dollars": text.dollars,
        "number": "{:,.0f}".format,
        "percent": "{:.1%}".format,
        "points": lambda share: f"{100 * share:+.1f}".replace("-", "\N{MINUS SIGN}"),
        "within": within,
    }
    return templates
