"""What a run is told, and what one method works with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import dspy

from aupair_dspy import Move, Portfolio
from benchmarks.quality.models import Meter, language_model
from benchmarks.quality.tasks import Case


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much work there is. Runs of other sizes keep their results apart.

    Attributes:
        n: The most attempts on a problem.
        budget: The compile calls of each optimizer.
        paper_budget: Those of the paper's recipe.
        paper_k: The most pairs in one of its mining prompts. The paper has 32, which a small model cannot read.
        limit: About the most problems in a set, for a quick trial.
    """

    n: int = 8
    budget: int = 600
    paper_budget: int = 3000
    paper_k: int = 4
    limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A run's options.

    Attributes:
        second_model: The model that pairs are transferred to. Without one, that is not measured.
        reflection_model: The model that writes GEPA's instructions; by default `model`.
        connect: Turns a model's name and its purpose into the model.
    """

    model: str
    runs: Path
    results: Path
    second_model: str | None = None
    reflection_model: str | None = None
    threads: int = 16
    sizes: Sizes = Sizes()
    connect: Callable[[str, str], dspy.LM] = language_model

    @property
    def label(self) -> str:
        """Names the model and any unusual size, in a form that suits a file."""
        unusual = [f"{name}{size}" for name, size in vars(self.sizes).items() if size != getattr(Sizes, name)]
        return "-".join(["".join(c if c.isalnum() or c in "._-" else "_" for c in self.model), *unusual])

    def summary_file(self, task: str) -> Path:
        """Return where a task's summary is kept."""
        return self.results / f"{task}-{self.label}.json"


@dataclass(frozen=True)
class Work:
    """One method's compile on one case.

    Attributes:
        folder: Its own folder, beside those of the case's other methods.
        meter: What it has spent so far.
    """

    setting: Setting
    case: Case
    folder: Path
    meter: Meter

    def repeating(self, move: Move, program: dspy.Module | None = None) -> Portfolio:
        """Return a portfolio that makes this move on every attempt, each time with a new draw."""
        return Portfolio(program or self.case.program(), self.case.domain, moves=[move] * self.setting.sizes.n)
