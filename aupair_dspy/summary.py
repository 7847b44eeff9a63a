"""What a compile chose, and why."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_SHOWN = 3


@dataclass(frozen=True)
class Step:
    """One position of a portfolio, as measured on the validation problems.

    Attributes:
        move: The move in words.
        gain: The change in mean delivered score that it brought.
        settled: The first words of each problem that is answered rightly with it, and was not before.
        score: The mean score up to and including it. The paper's recipe measures broken guesses only.
    """

    move: str
    gain: float
    settled: tuple[str, ...]
    score: float


@dataclass(frozen=True)
class Summary:
    """`print(compiled.summary)` shows it.

    Attributes:
        steps: The positions that were measured, in order.
        problems: How many validation problems they were measured on.
        notes: What the user should know, such as why the portfolio only resamples.
        calls: Requests sent to a model in each phase, across resumes.
        cost: Dollars paid, or `None` if the price is not known.
        capped: Whether a cap ended the compile while more calls could still have changed its choice.
    """

    steps: tuple[Step, ...] = ()
    problems: int = 0
    notes: tuple[str, ...] = ()
    calls: Mapping[str, int] = field(default_factory=dict)
    cost: float | None = None
    capped: bool = False

    def __str__(self) -> str:
        lines = []
        if self.steps:
            total = self.steps[-1].score
            lines.append(f"Chosen on {self.problems} validation problems; their score of {total:.1%} is optimistic.")
        for place, step in enumerate(self.steps, start=1):
            lines.append(f"{place:>2}. {step.gain:+6.1%}  {step.move}")
            lines += [f"{'':12}settles: {title}" for title in step.settled[:_SHOWN]]
            if len(step.settled) > _SHOWN:
                lines.append(f"{'':12}and {len(step.settled) - _SHOWN} more")
        if self.calls:
            phases = ", ".join(f"{phase} {count}" for phase, count in self.calls.items())
            lines.append(
                f"{sum(self.calls.values())} calls ({phases})" + (f", ${self.cost:.4f}." if self.cost else ".")
            )
        if self.capped:
            lines.append("The run was capped: raising max_calls or max_cost may find a better portfolio.")
        return "\n".join([*lines, *self.notes])
