"""How examples and the answer to repair appear in a predictor's call.

What stays the same comes first (instructions, the program's own demos, the move's examples), and the problem and its
guess come last, so that a provider's prefix cache can hit.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import dspy
import pydantic

from aupair_dspy.moves import Pair, Solved
from aupair_dspy.plain import as_text, plain

Signature = type[dspy.Signature]

LONGEST_FEEDBACK = 2000
"""Characters of a verifier's feedback that reach a prompt."""

_NO_REASONING = "I work out what is asked, and check my answer against it."
_REPAIR_FIELDS = {
    "previous_attempt": "An earlier answer, which may be wrong. Give a correct one.",
    "feedback": "What a check found in the earlier answer.",
}


def is_agent(signature: Signature) -> bool:
    """Whether the predictor answers by calling tools, so that an answer cannot be shown as its output."""
    return any(field.annotation is dspy.ToolCalls for field in signature.output_fields.values())


def storable(signature: Signature, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of a signature's fields as JSON data, without an agent's tools and conversation."""
    live = (dspy.History, dspy.Tool)
    kinds = {name: (field.annotation, *get_args(field.annotation)) for name, field in signature.fields.items()}
    return {
        name: plain(str(values[name]) if isinstance(values[name], dspy.Reasoning) else values[name])
        for name in kinds
        if values.get(name) is not None and name != "turn_budget" and not any(kind in live for kind in kinds[name])
    }


def with_examples(signature: Signature, demos: Sequence[Any], examples: Sequence[Solved]) -> dict[str, Any]:
    """Return the `signature` and `demos` for answering after these examples."""
    return _showing(signature, demos, [(example.inputs, example.fix) for example in examples])


def with_repair(
    signature: Signature, demos: Sequence[Any], pairs: Sequence[Pair], guess: tuple[Mapping[str, Any], str], words: bool
) -> dict[str, Any]:
    """Return the `signature`, `demos` and extra inputs for repairing `guess`, an answer and its `verdict_text`."""
    signature, (previous, feedback) = _repairing(signature, signature.instructions)
    shown = []
    for pair in pairs:
        verdict = verdict_text(pair.scores[0], pair.feedback if words else None, better=pair.scores[1])
        shown.append(({**pair.inputs, previous: answer_text(pair.guess), feedback: verdict}, pair.fix))
    # DSPy moves a demo that lacks a field to the front, with an apology.
    own = [{**demo, previous: "(none)", feedback: "(none)"} for demo in demos]
    return {**_showing(signature, own, shown), previous: answer_text(guess[0]), feedback: guess[1]}


def verdict_text(score: float, feedback: str | None, *, better: float = 1.0) -> str:
    """Word the verifier's verdict for the model. Without `feedback` it is scores alone, as in the paper."""
    if feedback is None:
        return f"It scores {score:.2f}. The improved answer scores {better:.2f}."
    feedback = feedback[:LONGEST_FEEDBACK]
    if score == 1:  # The verifier found nothing, which under voting does not make the answer right.
        return f"{feedback} It may still be wrong.".strip()
    return f"It scores {score:.2f}. {feedback}".strip()


def answer_text(answer: Mapping[str, Any]) -> str:
    """Word an answer: a single field as it is, several by name."""
    if len(answer) == 1:
        return as_text(next(iter(answer.values())))
    return _by_name(answer) or "(no usable answer)"


def _by_name(values: Mapping[str, Any]) -> str:
    return "\n".join(f"{name}: {as_text(value)}" for name, value in values.items())


def _showing(
    signature: Signature, demos: Sequence[Any], shown: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]]
) -> dict[str, Any]:
    if shown and is_agent(signature):
        worked = "".join(f"\n\nA solved example:\n{_by_name({**inputs, **fix})}" for inputs, fix in shown)
        return {"signature": signature.with_instructions(signature.instructions + worked), "demos": list(demos)}
    filler = {"reasoning": _NO_REASONING} if "reasoning" in signature.output_fields else {}
    added = [dspy.Example(_typed(signature, {**inputs, **filler, **fix})).with_inputs(*inputs) for inputs, fix in shown]
    return {"signature": signature, "demos": [*demos, *added]}


def _typed(signature: Signature, values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn JSON data back into the fields' types, so that a demo reads as the model should write."""
    typed = dict(values)
    for name in values.keys() & signature.fields.keys():
        annotation: Any = signature.fields[name].annotation
        if annotation not in (str, dspy.Reasoning):
            try:
                typed[name] = _adapter(annotation).validate_python(values[name])
            except (pydantic.ValidationError, pydantic.PydanticUserError):
                continue  # A label need not have the output's type; it is then shown as it is.
    return typed


@functools.lru_cache(maxsize=256)
def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(annotation)


@functools.lru_cache(maxsize=64)
def _repairing(signature: Signature, instructions: str) -> tuple[Signature, list[str]]:
    """Add the repair inputs under names that are free. `instructions` keys the cache, as it can change in place."""
    names = []
    for name, description in _REPAIR_FIELDS.items():
        while name in signature.fields:
            name = f"check_{name}"
        signature = signature.append(name, dspy.InputField(desc=description), type_=str)
        names.append(name)
    return signature, names


def is_optional(annotation: Any) -> bool:
    """Whether an input of this type may be left out."""
    return type(None) in get_args(annotation)
