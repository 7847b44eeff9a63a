"""Charts as inline SVG. They hold numbers and fixed words only: names go in the page's own legend."""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from markupsafe import Markup

from aupair_dspy.evaluation import OURS, Result
from aupair_dspy.report.scores import Scores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LINES = 5

# Matplotlib draws in stand-in colours, which become the page's variables and so follow its light or dark scheme.
_COLOURS = {
    name: f"#0000{place + 1:02x}"
    for place, name in enumerate(("muted", "rule", *(f"line{line}" for line in range(MOST_LINES))))
}
_DASHES = ("-", "--", ":", "-.", (0, (1, 3)))
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "xtick.major.size": 0,
    "xtick.major.pad": 8,
    "ytick.major.size": 0,
    "text.parse_math": False,
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), _COLOURS["muted"]),
    **dict.fromkeys(("axes.edgecolor", "grid.color"), _COLOURS["rule"]),
}
_drawing = threading.Lock()
"""Matplotlib's settings are global."""


def lines(scores: Scores) -> list[str]:
    """Return the names of the methods that are drawn, in the order of their colours."""
    return list(dict.fromkeys([OURS, "best-of-n", *scores.evaluation.curves]))[:MOST_LINES]


def by_n(scores: Scores) -> Markup:
    """Draw the measure against n."""
    from matplotlib.ticker import MaxNLocator

    def draw(axes: Axes) -> None:
        _curves(axes, scores, lambda result: result.n)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        axes.set_xlabel("n, the most attempts on a problem")

    return _svg("n", draw)


def by_cost(scores: Scores) -> Markup:
    """Draw the measure against dollars, or without prices against tokens, or without those against calls."""
    from matplotlib.ticker import MaxNLocator

    results = [result for curve in scores.evaluation.curves.values() for result in curve]
    units: Sequence[tuple[str, Callable[[Result], float]]] = (
        ("dollars for 1,000 problems", lambda result: 1000 * (result.cost or 0.0)),
        ("tokens for one problem", lambda result: result.tokens),
        ("calls for one problem", lambda result: result.calls),
    )
    label, cost = next((unit for unit in units if all(map(unit[1], results))), units[-1])

    def draw(axes: Axes) -> None:
        _curves(axes, scores, cost)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.set_xlim(left=0)
        axes.set_xlabel(label)

    return _svg("cost", draw)


def _curves(axes: Axes, scores: Scores, across: Callable[[Result], float]) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    for place, name in reversed(list(enumerate(lines(scores)))):
        curve = scores.evaluation.curves[name]
        axes.plot(
            [across(result) for result in curve],
            [100 * scores.value(result) for result in curve],
            color=_COLOURS[f"line{place}"],
            linestyle=_DASHES[place],
            linewidth=1.8,
            marker="o",
            markersize=3.5,
            markevery=1 + len(curve) // 33,
            clip_on=False,
        )
    # From zero, so that a difference of a point or two does not fill the chart.
    axes.set_ylim(0, min(100, max(10, 1.1 * axes.dataLim.ymax)))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(decimals=0))


def _svg(name: str, draw: Callable[[Axes], None]) -> Markup:
    from matplotlib import style
    from matplotlib.figure import Figure

    out = io.StringIO()
    with _drawing, style.context(["default", {**_STYLE, "svg.hashsalt": name}]):
        figure = Figure(figsize=(4.2, 2.6), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(
            out, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = "<svg" + out.getvalue().partition("<svg")[2]
    # Inside a page, namespaces are implied, a style sheet would be everyone's, and group ids would repeat.
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|<style.*?</style>|(?<=<g) id="[^"]*"', "", svg)
    for variable, colour in _COLOURS.items():
        svg = svg.replace(f": {colour}", f": var(--{variable})")
    return Markup(svg)
