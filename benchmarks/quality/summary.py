"""The summary of one task and model: figures only, from which the tables and plots are made.

    {"task", "model", "sets": {database or data set: {"train", "groups", "methods": {name: figures}}}}

`groups` has the sizes of the runs of paraphrases among the test problems. A method's figures are its `note`,
`compile_calls`, `compile_tokens` and, for each `n`, a string with a 1 for each problem that it got right, beside the
means `accuracy`, `ceiling`, `calls` and `tokens`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from aupair_dspy import paired_interval

Summary = dict[str, Any]


def read(path: Path) -> Summary:
    """Return a summary, which is empty if there is no such file yet."""
    return json.loads(path.read_bytes()) if path.exists() else {"sets": {}}


def write(path: Path, state: dict[str, Any]) -> None:
    """Replace a JSON file, so that an interruption leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(state, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def points(curve: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Return the figures of an evaluation's curve at n = 1, 2, 4 and so on."""
    return {
        str(result.n): {
            "right": "".join("01"[score == 1] for score in result.scores),
            **{name: round(getattr(result, name), 4) for name in ("accuracy", "ceiling", "calls", "tokens")},
        }
        for result in curve
        if result.n.bit_count() == 1
    }


@dataclass(frozen=True)
class Pool:
    """The problems of one or more test sets together."""

    title: str
    sets: dict[str, Any]

    @property
    def methods(self) -> list[str]:
        """The methods that have finished every set."""
        each = [entry["methods"] for entry in self.sets.values()]
        return [name for name in each[0] if all(name in found for found in each)] if each else []

    @property
    def groups(self) -> list[int]:
        """The sizes of the runs of paraphrases."""
        return [int(size) for entry in self.sets.values() for size in entry["groups"].split()]

    @property
    def attempts(self) -> list[int]:
        """The values of n that were measured."""
        return [int(n) for n in self.figures(self.methods[0])[0]["n"]]

    def having(self, *methods: str) -> "Pool":
        """Return the sets on which all these methods have finished."""
        return Pool(self.title, {name: s for name, s in self.sets.items() if s["methods"].keys() >= set(methods)})

    def figures(self, method: str) -> list[dict[str, Any]]:
        """Return a method's figures on each set."""
        return [entry["methods"][method] for entry in self.sets.values()]

    def right(self, method: str, n: int) -> np.ndarray:
        """Return 1 for each problem that the method got right with `n` attempts, and 0 for the others."""
        return np.array([int(mark) for found in self.figures(method) for mark in found["n"][str(n)]["right"]])

    def mean(self, method: str, n: int, name: str) -> float:
        """Return the mean `accuracy`, `ceiling`, `calls` or `tokens` over the problems."""
        if name == "accuracy":
            return float(self.right(method, n).mean())
        each = [found["n"][str(n)] for found in self.figures(method)]
        return float(np.average([point[name] for point in each], weights=[len(point["right"]) for point in each]))

    def spent(self, method: str, name: str) -> float:
        """Return the mean `calls` or `tokens` of one compile."""
        return float(np.mean([found[f"compile_{name}"] for found in self.figures(method)]))

    def lead(self, ours: tuple[str, int], theirs: tuple[str, int]) -> tuple[float, float, float]:
        """Return how far one method at its n is ahead of another in accuracy, with the paired 95% interval.

        Paraphrases tend to be right or wrong together, so a group of them is one observation, weighted by its size.
        """
        sizes = self.groups
        totals = np.add.reduceat(self.right(*ours) - self.right(*theirs), np.cumsum([0, *sizes[:-1]]))
        return paired_interval(totals / np.mean(sizes))


def headline(state: Summary) -> list[Pool]:
    """Return what the targets are judged on: all databases together, or each data set of code by itself."""
    if not state["task"].endswith("sql"):
        return by_set(state)
    sets = {name: entry for name, entry in state["sets"].items() if entry["methods"]}
    return [Pool("All databases", sets)] if sets else []


def by_set(state: Summary) -> list[Pool]:
    """Return each test set that has any figures."""
    return [Pool(name, {name: entry}) for name, entry in state["sets"].items() if entry["methods"]]
