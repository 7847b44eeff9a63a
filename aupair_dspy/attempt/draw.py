"""One move on one problem. Mining, selection, inference and evaluation all get their answers here."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import dspy

from aupair_dspy.attempt import prompt
from aupair_dspy.attempt.hooks import Hooked
from aupair_dspy.attempt.program import Problem, Program
from aupair_dspy.domain import Verdict
from aupair_dspy.errors import AuPairError, SetupError
from aupair_dspy.moves import Move, Repair, Resample
from aupair_dspy.plain import digest
from aupair_dspy.run.faults import is_about_the_prompt
from aupair_dspy.run.gate import Tab, gated
from aupair_dspy.run.threads import off_loop

# What a program's own code raises on an answer that it cannot use. Anything else may be an outage, and is raised.
_UNUSABLE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, AssertionError, SyntaxError)


@dataclass(frozen=True)
class Guess:
    """The answer that repairs work on, with the verifier's verdict."""

    answer: Mapping[str, Any]
    verdict: Verdict


@dataclass
class Answer:
    """What the program made of a move.

    Attributes:
        prediction: What it returned, or `None` if the model's reply was of no use.
        error: Why the reply was of no use.
        seen: The target predictor's own inputs, or `None` if the program never called it.
        trace: The program's trace.
        dropped: How many of the move's examples were left out because they overflowed the context or were filtered.
    """

    prediction: dspy.Prediction | None = None
    error: Exception | None = None
    seen: dict[str, Any] | None = None
    trace: list[Any] = field(default_factory=list)
    dropped: int = 0


class Draw:
    """One draw of a move.

    Args:
        take: 0 runs the model as it is set up; each other number is another draw at temperature 1.0.
        guess: The answer to repair, for a move that repairs.
    """

    def __init__(
        self, program: Program, problem: Problem, move: Move, *, take: int, guess: Guess | None, seed: int
    ) -> None:
        self.program, self.problem, self.move, self.take = program, problem, move, take
        self.guess = guess if move.repairs else None
        self._offered = move.examples(problem.text, problem.key)
        self._words = not isinstance(move, Repair) or move.feedback
        self._whole_program = take > 0 and isinstance(move, Resample)
        self._seed = seed
        self._given = program.taken_from(problem.inputs)
        self._answer = Answer()
        self._done = False

    @functools.cached_property
    def id(self) -> str:
        """Equal for draws that make the same requests, even if their moves differ."""
        shown = [example.id if self.guess else example.solution_id for example in self._offered]
        return digest(self._seed, self.problem.id, shown, self.take, self._whole_program, self.guess, self._words)

    def run(self, tab: Tab) -> Answer:
        """Run the program, charging `tab`.

        Raises:
            dspy.LMError: The provider failed, and retries did not help.
        """
        if not hasattr(type(self.program.module), "forward"):
            return asyncio.run(self.arun(tab))
        while not self._done:
            with self._running(tab):
                self._keep(self.program.module(**self._given))
        return self._answer

    async def arun(self, tab: Tab) -> Answer:
        """Do as `run`, without blocking the event loop."""
        module = self.program.module
        has_async_model = all(isinstance(lm.engine, str) or lm.async_engine for lm in self.program.models())
        if hasattr(type(module), "forward") and not (has_async_model and hasattr(module, "aforward")):
            return await off_loop(lambda: self.run(tab))
        while not self._done:
            with self._running(tab):
                self._keep(await module.acall(**self._given))
        return self._answer

    def inputs(self) -> dict[str, Any]:
        """Return the target predictor's own inputs, as JSON data."""
        return prompt.storable(self.program.signature, self._answer.seen or {})

    def outputs(self) -> dict[str, Any]:
        """Return the target predictor's own outputs from its last call, as JSON data."""
        slot = (self.program.owner, self.program.target)
        own = [output for predictor, _, output in self._answer.trace if getattr(predictor, "slot", None) == slot]
        return prompt.storable(self.program.signature, dict(own[-1])) if own else {}

    def _keep(self, result: Any) -> None:
        if not isinstance(result, dspy.Example | Mapping):
            raise SetupError(f"The program returned a {type(result).__name__}. Make it return a dspy.Prediction.")
        self._answer.prediction = result if isinstance(result, dspy.Prediction) else dspy.Prediction(**result)

    @contextmanager
    def _running(self, tab: Tab) -> Iterator[None]:
        answer = self._answer
        self._examples = self._offered[answer.dropped :]
        answer.trace, self._done = [], True
        hooks = {**(dspy.settings.get("aupair_hooks") or {}), self.program.owner: self._hook}
        try:
            with tab.charged(aupair_hooks=hooks, trace=answer.trace):
                yield
        except dspy.LMError as error:
            if not is_about_the_prompt(error):
                raise
            if self._examples:
                answer.dropped += max(1, len(self._examples) // 4)
                self._done = False
            else:  # The problem is turned down by itself, which is no fault of the examples.
                answer.error, answer.dropped = error, 0
        except dspy.AdapterParseError as error:
            answer.error = error
        except _UNUSABLE as error:
            if isinstance(error, AuPairError) or error is tab.failure or not tab.usage.asked:
                raise
            answer.error = error

    def _hook(self, predictor: Hooked, kwargs: dict[str, Any]) -> dict[str, Any]:
        signature: Any = dspy.ensure_signature(kwargs.get("signature") or predictor.signature or "")
        # A program that forwards all its inputs would have DSPy warn of the domain's, on every call.
        kwargs = {k: v for k, v in kwargs.items() if k in signature.fields or k not in self._given}
        is_target = predictor.slot[1] == self.program.target
        if self.take and (is_target or self._whole_program):
            lm = kwargs["lm"] = gated(kwargs["lm"], draw=self.id)
            config = kwargs["config"] = {**kwargs.get("config", {}), "temperature": 1.0}
            if (seed := {**lm.kwargs, **predictor.config, **config}.get("seed")) is not None:
                config["seed"] = seed + self.take  # Or the provider would repeat itself.
        if not is_target:
            return kwargs
        if self._answer.seen is None or not prompt.is_agent(signature):  # An agent is told the problem only once.
            self._answer.seen = kwargs
        demos = kwargs.get("demos", predictor.demos)
        if self.guess is None:
            return {**kwargs, **prompt.with_examples(signature, demos, self._examples)}
        words = self._words
        verdict = prompt.verdict_text(self.guess.verdict.score, self.guess.verdict.feedback if words else None)
        return {**kwargs, **prompt.with_repair(signature, demos, self._examples, (self.guess.answer, verdict), words)}  # type: ignore[arg-type]
