"""Markdown tables and SVG plots, from a summary alone."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.quality.summary import Pool, Summary, by_set, headline

OURS, FLOOR = "default", "best-of-n"
RIVALS = (FLOOR, "nearest", "bootstrap", "gepa", "self-repair", "random-pairs")
TRANSFERS = (("other-databases", FLOOR), ("other-databases", OURS), ("second-transfer", "second-best-of-n"))
_LEGEND = (
    "Accuracy is the share of delivered answers that are right. In brackets are the mean calls and tokens for one "
    "problem, with early stopping. The ceiling is the share of problems with any right attempt among those made at the "
    "largest n. Compile figures are for one compile, and count cached answers. Leads are in points, with paired 95% "
    "intervals that take a group of paraphrases as one observation."
)


def markdown(state: Summary) -> str:
    """Return the tables of whatever has finished."""
    parts = [f"## {state['task']} with {state['model']}", _LEGEND]
    for pool in headline(state):
        parts += _scores(pool)
        if rows := list(_targets(pool.having(OURS, FLOOR), must_lead=state["task"].endswith("sql"))):
            parts.append(_table(["Target", "Comparison", "Problems", "Lead", "Met"], rows))
        if rows := list(_transfers(pool)):
            parts.append(_table(["Transfer", "Problems", "Lead"], rows))
    parts += [part for pool in by_set(state) if pool not in headline(state) for part in _scores(pool)]
    notes = {(name, pool.figures(name)[0]["note"]): None for pool in by_set(state) for name in pool.methods}
    return "\n\n".join([*parts, "\n".join(f"- `{name}`: {note}." for name, note in notes)]) + "\n"


def plot(state: Summary, path: Path) -> None:
    """Draw accuracy against mean calls, if any method has finished the whole task."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    pools = [pool for pool in headline(state) if pool.methods]
    if not pools:
        return
    figure = Figure(figsize=(1.5 + 5.5 * len(pools), 4.2), layout="constrained")
    for axes, pool in zip(figure.subplots(1, len(pools), squeeze=False)[0], pools, strict=True):
        for place, name in enumerate((OURS, *RIVALS)):
            if name in pool.methods:
                calls = [pool.mean(name, n, "calls") for n in pool.attempts]
                accuracy = [100 * pool.mean(name, n, "accuracy") for n in pool.attempts]
                style = {"color": f"C{place}", "marker": "osD^vPX"[place], "linewidth": 2.6 if name == OURS else 1.2}
                axes.plot(calls, accuracy, label="AuPair" if name == OURS else name, **style)
        axes.set_title(f"{pool.title}: {sum(pool.groups)} test problems, {state['model']}")
        axes.set(
            xlabel=f"Mean calls for one problem, at n = {', '.join(map(str, pool.attempts))}", ylabel="Accuracy, %"
        )
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quality"}):
        figure.savefig(path, metadata={"Date": None})


def _scores(pool: Pool) -> list[str]:
    if not pool.methods:
        return []
    rows = [
        [
            name,
            *(_point(pool, name, n) for n in pool.attempts),
            f"{pool.mean(name, pool.attempts[-1], 'ceiling'):.1%}",
            *(f"{pool.spent(name, unit):,.0f}" for unit in ("calls", "tokens")),
        ]
        for name in pool.methods
    ]
    title = pool.title + (f" ({', '.join(pool.sets)})" if pool.title not in pool.sets else "")
    train = sum(entry["train"] for entry in pool.sets.values())
    header = ["Method", *(f"n = {n}" for n in pool.attempts), "Ceiling", "Compile calls", "Compile tokens"]
    return [f"### {title}: {sum(pool.groups)} test and {train} training problems", _table(header, rows)]


def _point(pool: Pool, name: str, n: int) -> str:
    accuracy, calls, tokens = (pool.mean(name, n, figure) for figure in ("accuracy", "calls", "tokens"))
    return f"{accuracy:.1%} ({calls:.1f}; {tokens:,.0f})"


def _targets(pool: Pool, *, must_lead: bool) -> Iterator[list[str]]:
    """Yield a row for each comparison that the targets name. Without `must_lead`, not clearly behind will do."""
    if not pool.sets:
        return
    most = pool.attempts[-1]
    for n in pool.attempts[:-1]:
        cells, (lead, _, _) = _compared(pool, (OURS, n), (FLOOR, most))
        yield [f"The score of best-of-{most} with fewer attempts", *cells, _met(lead >= 0)]
    rivals = [name for name in RIVALS if name in pool.methods]
    others = f"the best other method, of {len(rivals)} measured"
    for n in pool.attempts:
        best = max(rivals, key=lambda name: pool.mean(name, n, "accuracy"))
        cells, (lead, low, high) = _compared(pool, (OURS, n), (best, n))
        if must_lead:
            yield [
                f"Ahead of {others}",
                *cells,
                "within the interval" if low <= 0 < lead else _met(lead > 0),
            ]
        else:
            yield [f"Not clearly behind {others}", *cells, _met(high >= 0)]
    if (both := pool.having("paper")).sets:
        cells, (lead, _, _) = _compared(both, (OURS, most), ("paper", most))
        ours, theirs = both.spent(OURS, "calls"), both.spent("paper", "calls")
        claim = f"The paper's score for a fifth of its compile calls ({ours:,.0f} against {theirs:,.0f})"
        yield [claim, *cells, _met(lead >= 0) + ("" if 5 * ours <= theirs else " in score; no in calls")]


def _transfers(pool: Pool) -> Iterator[list[str]]:
    for ours, theirs in TRANSFERS:
        if (both := pool.having(ours, theirs)).sets:
            yield from (_compared(both, (ours, n), (theirs, n))[0] for n in both.attempts)


def _compared(pool: Pool, ours: tuple[str, int], theirs: tuple[str, int]) -> tuple[list[str], tuple[float, ...]]:
    """Return the cells of a comparison, and the lead with its interval."""
    mean, low, high = (round(100 * value, 6) + 0.0 for value in pool.lead(ours, theirs))
    sides = " against ".join(f"{name} at n = {n} ({pool.mean(name, n, 'accuracy'):.1%})" for name, n in (ours, theirs))
    return [sides, str(sum(pool.groups)), f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"], (mean, low, high)


def _met(met: bool) -> str:
    return "yes" if met else "no"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
