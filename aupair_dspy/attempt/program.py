"""A user's program as AuPair sees it: what it takes, and which predictor is shown the examples."""

from __future__ import annotations

import functools
import inspect
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from aupair_dspy.attempt import hooks, prompt
from aupair_dspy.domain import Domain
from aupair_dspy.errors import DataError, SetupError
from aupair_dspy.moves import Solved
from aupair_dspy.plain import as_text, digest
from aupair_dspy.run import fingerprint


@dataclass(frozen=True)
class Problem:
    """One problem, ready to be attempted.

    Attributes:
        inputs: Its inputs with the prepared ones, for the domain.
        given: Those that the program takes.
        text: The problem in words: what the program takes of the inputs as they came.
        guess: The answer to repair, if one came with it.
        example: The example that it came from, with its labels. There is none at inference.
    """

    inputs: Mapping[str, Any]
    given: Mapping[str, Any]
    text: str
    guess: Mapping[str, Any] | None
    example: dspy.Example | None = None

    @functools.cached_property
    def key(self) -> str:
        """Equal for problems that differ only in case, spacing, labels or inputs that the program does not take."""
        return digest({name: " ".join(as_text(value).casefold().split()) for name, value in self.given.items()})

    @functools.cached_property
    def id(self) -> str:
        """Equal only for problems that are the same in every way."""
        # The prepared inputs stand for the raw ones, which may hold a password.
        return digest(self.inputs, self.guess, None if self.example is None else dict(self.example.labels()))


class Program(hooks.Owner):
    """A private copy of a program.

    Attributes:
        module: The copy.
        target: The name of the predictor that is shown the examples, once that is known.
        required: The inputs that it needs.
        taken: The inputs that it takes, or `None` if it takes any.
    """

    def __init__(self, module: dspy.Module) -> None:
        if not isinstance(module, dspy.Module):
            raise SetupError(
                f"The program is {module!r}. Pass a dspy.Module, such as dspy.Predict('question -> answer')."
            )
        self.module = hooks.copied(module)
        self.owner = uuid.uuid4().hex
        hooks.hook(self.module, self.owner)
        self.target: str | None = None
        # DSPy finds predictors by walking every list of a module, its history too: far too slow for each attempt.
        self._all: dict[str, Any] = dict(self.module.named_predictors())
        self.required, self.taken = self._parameters()

    @property
    def predictors(self) -> dict[str, Any]:
        """The copy's predictors by name. They are looked up anew, in case one has been replaced."""
        self._all = dict(self.module.named_predictors())
        return {name: found for name, found in self._all.items() if found.slot[0] == self.owner}

    @property
    def signature(self) -> prompt.Signature:
        """The target's signature."""
        signature: prompt.Signature = self._all[self.target or ""].signature
        return signature

    @property
    def is_single_call(self) -> bool:
        """Whether the program is known to be one predictor that is given the problem as it is."""
        return type(self.module) in (hooks.Hooked, dspy.ChainOfThought)

    @property
    def outputs(self) -> list[str]:
        """The names of all outputs that the program is known to produce, reasoning aside."""
        signatures = [found.signature for found in self._all.values() if found.slot[0] == self.owner]
        signatures = [found for found in [self._own_signature(), *signatures] if found and not prompt.is_agent(found)]
        return [name for name in dict.fromkeys(n for s in signatures for n in s.output_fields) if name != "reasoning"]

    @property
    def demo_outputs(self) -> list[str] | None:
        """The outputs that an example shows: the target's, or `None` for an agent, which is shown final answers."""
        return None if prompt.is_agent(self.signature) else list(self.signature.output_fields)

    def storable(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of the values that the target takes or gives, as JSON data."""
        return prompt.storable(self.signature, values)

    def require_fits(self, examples: Sequence[Solved]) -> None:
        """Raise `SetupError` unless the target has an input and an output of each example."""
        outputs = self.demo_outputs or self.outputs
        for example in examples:
            if not (example.inputs.keys() & self.signature.input_fields.keys() and example.fix.keys() & set(outputs)):
                raise SetupError(
                    f"The pairs go from {', '.join(example.inputs)} to {', '.join(example.fix)}, but the predictor is "
                    f"'{self.signature.signature}'. Use the same field names."
                )

    def load_prompts(self, states: Mapping[str, Any]) -> None:
        """Give each predictor its saved instructions and demos."""
        if states.keys() != self.predictors.keys():
            raise SetupError(f"its predictors were {', '.join(states)}, not {', '.join(self.predictors)}")
        for name, predictor in self.predictors.items():
            if len(states[name]["signature"]["fields"]) != len(predictor.signature.fields):
                raise SetupError(f"the predictor {name!r} had other fields")
            predictor.load_state(states[name])

    def aim(self, judged: Collection[str], name: str | None = None) -> None:
        """Choose the target: the predictor called `name`, else the only one, else the one that gives a judged field."""
        predictors = self.predictors
        if not predictors:
            raise SetupError("The program has no predictor to show examples to. Create one in its __init__.")
        if name is not None:
            found = [full for full in predictors if name in (full, full.removesuffix(".predict"))]
            cause = f"The program has no predictor {name!r}."
        else:
            found = [full for full, p in predictors.items() if p.signature.output_fields.keys() & set(judged)]
            found = list(predictors) if len(predictors) == 1 else found
            cause = "It is not clear which predictor gives the judged output."
        if len(found) != 1:
            raise SetupError(f"{cause} Name one of {', '.join(map(repr, predictors))} with predictor=...")
        if self.is_single_call and (missing := set(judged) - predictors[found[0]].signature.output_fields.keys()):
            raise SetupError(
                f"The domain judges the output {min(missing)!r}, but the program gives {', '.join(self.outputs)}. "
                "Rename the output in the program's signature."
            )
        self.target = found[0]

    def models(self) -> list[dspy.BaseLM]:
        """Return the model of each predictor, without repeats."""
        found = [predictor.lm or dspy.settings.lm for predictor in self._all.values()]
        if not all(isinstance(lm, dspy.BaseLM) for lm in found):
            raise SetupError("No model is configured. Call dspy.configure(lm=dspy.LM('provider/model')) first.")
        return list({id(lm): lm for lm in found}.values())

    def pose(self, inputs: Mapping[str, Any], domain: Domain, example: dspy.Example | None = None) -> Problem:
        """Prepare a problem from its inputs.

        Raises:
            DataError: The program lacks an input that it needs.
        """
        raw = {name: value for name, value in inputs.items() if name != "guess" or name in (self.taken or ())}
        merged = {**raw, **domain.prepare(raw)}
        given = self.taken_from(merged)
        text = "\n".join(as_text(given[name]) for name in sorted(given.keys() & raw.keys() or given))
        return Problem(merged, given, text, self._guess(inputs.get("guess"), domain), example)

    def taken_from(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs that the program takes, or raise `DataError` if it needs another."""
        if missing := [name for name in self.required if name not in inputs]:
            raise DataError(
                f"The program needs the input {missing[0]!r}, and got {', '.join(map(repr, inputs)) or 'none'}. "
                "Add or rename the field, and list it in with_inputs(...) if this is an example."
            )
        return {name: value for name, value in inputs.items() if self.taken is None or name in self.taken}

    def few_shot(self, examples: Sequence[Solved]) -> dspy.Module:
        """Return a copy in the user's own classes whose target always shows these examples."""
        module = hooks.copied(self.module)
        target = dict(module.named_predictors())[self.target]
        hooks.unhook(module, self.owner)
        vars(target).update(prompt.with_examples(target.signature, target.demos, examples))
        return module

    def frame_size(self) -> int:
        """Return the bytes of the target's prompt without a problem: its instructions and its own demos."""
        target = self.predictors[self.target or ""]
        frame = (dspy.settings.adapter or dspy.XMLAdapter()).format(target.signature, target.demos, {})
        return len(f"{frame.system}{''.join(message.text or '' for message in frame.messages)}".encode())

    def fingerprint(self) -> str:
        """Fingerprint the program's code, prompts and settings."""
        state = self.module.dump_state()
        predictors = [(found.signature.signature, found.config) for found in self.module.predictors()]
        return digest(fingerprint.of_object(self.module), state, predictors, self.target)

    def _guess(self, guess: Any, domain: Domain) -> dict[str, Any] | None:
        if guess is None or (isinstance(guess, str) and not guess):
            return None
        judged = domain.outputs or self.outputs
        if isinstance(guess, Mapping | dspy.Example) and set(guess.keys()) & set(judged):
            return dict(guess)
        if len(judged) != 1:
            raise DataError(f"The input 'guess' must be a dict of the outputs {', '.join(judged)}.")
        return {judged[0]: guess}

    def _own_signature(self) -> Any:
        inner = self.module.predict if isinstance(self.module, dspy.ChainOfThought) else self.module
        signature = getattr(inner, "signature", None)
        return signature if isinstance(signature, dspy.SignatureMeta) else None

    def _parameters(self) -> tuple[list[str], set[str] | None]:
        """Return the inputs that the program needs, and those that it takes (`None` if it takes any)."""
        method = getattr(type(self.module), "forward", None) or getattr(type(self.module), "aforward", None)
        if method is None:
            raise SetupError(f"{type(self.module).__name__} has no forward method. Add one.")
        parameters = list(inspect.signature(method).parameters.values())[1:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        required, taken = [p.name for p in named if p.default is p.empty], {p.name for p in named}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return required, taken
        if (signature := self._own_signature()) is None:
            return required, None
        fields = signature.input_fields
        needed = [name for name, f in fields.items() if f.is_required() and not prompt.is_optional(f.annotation)]
        return required + needed, taken | fields.keys()
