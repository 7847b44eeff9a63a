"""The compiled module: it tries its moves on a problem and returns the best answer."""

from __future__ import annotations

import asyncio
import json
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy

from aupair_dspy.attempt import Program
from aupair_dspy.domain import Domain
from aupair_dspy.errors import SetupError, StorageError
from aupair_dspy.inquiry import Answered, Inquiry
from aupair_dspy.metric import Function, MetricDomain, domain_from
from aupair_dspy.moves import Move, Pair, Repair, Resample
from aupair_dspy.plain import plain
from aupair_dspy.plan import Plan, read_state
from aupair_dspy.recipe import Recipe, require_count
from aupair_dspy.run.cluster import connected
from aupair_dspy.run.gate import gating
from aupair_dspy.run.threads import map_all, off_loop, take_turn
from aupair_dspy.summary import Summary

if TYPE_CHECKING:
    from aupair_dspy.evaluation import Evaluation


class Portfolio(dspy.Module):
    """Makes up to `n` attempts on a problem, each with its own move, and returns the one that the verifier picks.

    `AuPair.compile` returns one. Build one directly to `load` a saved one, or to run moves of your own choice.

    Args:
        program: The program to run. It is copied.
        domain: Judges the answers. `metric`, `verifier` and `threshold` stand in for it, as in `AuPair`.
        moves: What each attempt does. With none, attempts repair with feedback and resample by turns.
        n: The most attempts on a problem. By default one for each move, or 8.
        predictor: The name of the predictor that is shown the examples, if that is not clear.

    Attributes:
        parallel: How many attempts run at once after the first. It changes the wait and the calls, not the winner.
        run_dir: Where `evaluate` keeps its journal, if anywhere.
        recipe: The prices, progress setting and Ray cluster that `evaluate` uses.
    """

    def __init__(
        self,
        program: dspy.Module,
        domain: Domain | str | None = None,
        *,
        metric: Function | None = None,
        verifier: Function | None = None,
        threshold: float | None = 1.0,
        moves: Iterable[Move] | None = None,
        n: int | None = None,
        predictor: str | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.domain = domain_from(domain, metric, verifier, threshold)
        self._program = Program(program.program if isinstance(program, Portfolio) else program)
        self.program: dspy.Module = self._program.module
        chosen = list(moves or ())
        if strays := [move for move in chosen if not isinstance(move, Move)]:
            raise SetupError(f"moves= takes moves, such as Resample() or Repair([pair]), not {strays[0]!r}.")
        n = require_count("n", (len(chosen) or 8) if n is None else n)
        self.plan = Plan(chosen or [Repair(), Resample()] * ((n + 1) // 2), n, predictor)
        self.parallel = 4
        self.run_dir: Path | None = None
        self.recipe = Recipe()

    @property
    def n(self) -> int:
        """The most attempts on a problem. Each prefix of the moves is a portfolio, so it may be lowered."""
        return self.plan.n

    @n.setter
    def n(self, value: int) -> None:
        self.plan.n = require_count("n", value)

    @property
    def moves(self) -> list[Move]:
        """What each attempt does, in order."""
        return self.plan.moves

    @property
    def pairs(self) -> list[Pair]:
        """The golden pairs, in the order in which the moves show them.

        If the moves only search for the nearest examples, they are the complementary pairs that `as_few_shot` shows.
        """
        return list({pair.id: pair for move in self.moves for pair in move.fixed}.values()) or self.plan.few_shot

    @property
    def candidates(self) -> list[Pair]:
        """Every pair that was mined."""
        return self.plan.candidates

    @property
    def summary(self) -> Summary:
        """What the compile chose and spent. Print it."""
        return self.plan.summary

    @property
    def outputs(self) -> list[str]:
        """The names of the program's outputs."""
        return self._program.outputs

    def __str__(self) -> str:
        return str(self.summary) or "\n".join(map(str, self.moves[: self.n]))

    def forward(self, **inputs: Any) -> Answered:
        """Answer a problem. `prediction.aupair` says how.

        Raises:
            DataError: An input is missing.
            dspy.LMError: Every attempt failed, or the provider refused the first for good, as for a bad key.
        """
        inquiry = self._inquiry(inputs)
        with gating():
            while draws := inquiry.wave(self.parallel):
                inquiry.add(map_all(inquiry.attempt, draws, len(draws)))
        return inquiry.result()

    async def aforward(self, **inputs: Any) -> Answered:
        """Do as `forward`, without blocking the event loop."""
        await take_turn()
        may_block = "guess" in inputs or getattr(self.domain.prepare, "__func__", None) is not Domain.prepare
        inquiry = await off_loop(lambda: self._inquiry(inputs)) if may_block else self._inquiry(inputs)
        with gating():
            while draws := inquiry.wave(self.parallel):
                inquiry.add(await asyncio.gather(*map(inquiry.aattempt, draws)))
        return inquiry.result()

    def evaluate(
        self,
        examples: Iterable[dspy.Example],
        *,
        others: Mapping[str, Sequence[Move]] | None = None,
        num_threads: int = 16,
        max_calls: int | None = None,
        max_cost: float | None = None,
    ) -> Evaluation:
        """Compare the portfolio with one call and with best-of-n, on examples that the compile did not see.

        Args:
            examples: Labelled examples. Those that the compile saw are left out, unless that is all of them.
            others: More lists of moves to compare with, by name.
            num_threads: The most requests in flight, and the most answers being judged beside them.
            max_calls: A hard cap on requests. Problems that it leaves unfinished are left out of the figures.
            max_cost: The same in dollars.
        """
        from aupair_dspy.evaluation import evaluate

        with connected(self.recipe.ray):
            return evaluate(self, examples, others or {}, threads=num_threads, caps=(max_calls, max_cost))

    def as_few_shot(self) -> dspy.Module:
        """Return the user's own program with the demos that did best in one call. It has none if none helped.

        It knows nothing of the domain: give it any prepared inputs, and expect its answer as the model wrote it.
        """
        return self.aimed().few_shot(self.plan.few_shot)

    def save(self, path: str | os.PathLike[str], save_program: bool = False, modules_to_serialize: Any = None) -> None:
        """Write the moves, their examples and the program's prompts as JSON. No model, key or code is saved."""
        file = Path(path)
        if save_program or file.suffix.lower() != ".json":
            raise SetupError("A portfolio is saved as JSON and never pickled. Give a path that ends in .json.")
        self.aimed()
        state = self.plan.dump_state() | {"program": {n: p.dump_state() for n, p in self._program.predictors.items()}}
        draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(plain(state), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
            draft.replace(file)
        except OSError as error:
            raise StorageError(f"{file} cannot be written: {error.strerror}. Save it somewhere else.") from error
        finally:
            if draft.exists():
                draft.unlink()

    def load(
        self, path: str | os.PathLike[str], allow_pickle: bool = False, allow_unsafe_lm_state: bool = False
    ) -> None:
        """Read what `save` wrote. The model stays as it is configured or pinned now.

        Raises:
            StorageError: The file is unreadable, newer than this release, or for another program. Nothing changes.
        """
        state = read_state(Path(path))
        plan = Plan.from_state(state)
        trial = Program(self.program)
        try:
            for program in (trial, self._program):
                program.load_prompts(state["program"])
                program.aim(plan.outputs, plan.predictor)
                program.require_fits([*plan.candidates, *(pair for move in plan.moves for pair in move.fixed)])
        except (KeyError, TypeError, ValueError) as error:
            raise StorageError(
                f"{path} was saved from another program ({error}). Build the Portfolio on the one that was compiled."
            ) from error
        self.plan = plan

    def aimed(self) -> Program:
        """Return the inner program, with its target chosen."""
        if isinstance(self.domain, MetricDomain):
            self.domain.outputs = self.plan.outputs
        if self._program.target is None or self._program.target != self.plan.predictor:
            self._program.aim(self.domain.outputs, self.plan.predictor)
            self.plan.predictor = self._program.target
        return self._program

    def _inquiry(self, inputs: Mapping[str, Any]) -> Inquiry:
        require_count("parallel", self.parallel)
        return Inquiry(self.aimed(), self.domain, inputs, self.moves, self.n, self.recipe.prices)
