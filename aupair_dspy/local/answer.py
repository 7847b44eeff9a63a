"""Has the model write a task's outputs one at a time, each in a form that its type allows.

The functions here are generators that yield a `Job` and are sent its text, so one piece of logic serves both blocking
and async calls.
"""

from __future__ import annotations

import json
import re
from collections.abc import Generator
from dataclasses import replace
from typing import Any, TypeVar

import dspy
from pydantic import TypeAdapter

from aupair_dspy.local.prompt import chat, first_words, heading, language, section
from aupair_dspy.local.runner import Job
from aupair_dspy.local.task import Field, Task

T = TypeVar("T")
Steps = Generator[Job, str, T]

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3}\b)*(?:\.\d+)?")
_MOST_ITEMS = 12
_MOST_DEPTH = 4  # Past this, lists are empty and optional values null, so that a recursive type ends.
# What follows a finished function when its problem came with an assert.
_USAGE = ("\nassert ", "\nprint(", "\n# Test", "\n# test", "\n# Example", "\nif __name__")


def answer(task: Task, settings: Job) -> Steps[str]:
    """Return the reply in the adapter's format. `settings` carries the sampling options and the user's stops."""
    job = replace(settings, turns=chat(task))
    values: dict[str, Any] = {}
    done = ""
    for field in task.outputs:
        markers = (f"</{field.name}>", "[[ ## ")  # These would end the field early for the adapter.
        start = replace(job, opening=done + heading(task, field), stop=job.stop + markers)
        if field is not task.outputs[-1]:  # Reasoning that rambles must leave room for the answer.
            start = replace(start, max_tokens=max(1, job.max_tokens // 2))
        if kind := language(task, field):
            value: Any = yield from _code(start, kind, task)
        elif field.annotation in (str, dspy.Reasoning):
            others = [f"\n{heading(task, other).splitlines()[0]}" for other in task.outputs]
            value = (yield replace(start, stop=(*start.stop, *others))).strip()
        else:
            value = yield from _typed(start, field)
        values[field.name] = value
        done += section(task, field, value if isinstance(value, str) else _json(value)) + "\n"
    return task.reply(values)


def _code(job: Job, kind: str, task: Task) -> Steps[str]:
    lead = first_words(task, kind)
    stop = (*job.stop, "```", *(_USAGE if lead.startswith("def ") else ()))
    # Docstrings and comments would double the length of an answer.
    avoid = (' """', " #") if kind == "python" else ()
    code = lead + (yield replace(job, opening=job.opening + lead, stop=stop, avoid=avoid))
    return code.strip("\n").rstrip()


def _typed(job: Job, field: Field) -> Steps[Any]:
    schema = TypeAdapter(field.annotation).json_schema(by_alias=False)
    definitions = schema.get("$defs", {})
    options = _options(schema, definitions)
    if choices := _choices(options):
        # A model cannot pick well among labels that it was not shown.
        *earlier, (role, text) = job.turns
        turns = (*earlier, (role, f"{text}\n{field.name} is one of: {', '.join(map(str, choices))}"))
        return (yield from _choose(replace(job, turns=turns), {f" {choice}": choice for choice in choices}))
    return (yield from _value(job, schema, definitions, 0))


def _options(schema: Any, definitions: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the alternatives of a JSON schema, with references followed."""
    if not isinstance(schema, dict) or not schema:  # Any value will do.
        return [{"type": "string"}, {"type": "number"}]
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    branches = schema.get("anyOf", schema.get("oneOf"))
    return [option for branch in branches for option in _options(branch, definitions)] if branches else [schema]


def _choices(options: list[dict[str, Any]]) -> list[Any]:
    """Return every value that the alternatives allow, or nothing if there is no end to them."""
    finite: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    each = [[o["const"]] if "const" in o else o.get("enum", finite.get(o.get("type", ""), [])) for o in options]
    return [value for values in each for value in values] if all(each) else []


def _choose(job: Job, choices: dict[str, T]) -> Steps[T]:
    if len(choices) == 1:
        return next(iter(choices.values()))
    return choices[(yield replace(job, choices=tuple(choices)))]


def _value(job: Job, schema: Any, definitions: dict[str, Any], depth: int) -> Steps[Any]:
    """Write a JSON value after the job's opening. The punctuation is ours, and only the leaves are the model's."""
    options = _options(schema, definitions)
    if choices := _choices(options):
        return (yield from _choose(job, {f" {_json(choice)}": choice for choice in choices}))
    starts = {"null": " null", "array": " [", "object": " {", "integer": " ", "number": " ", "boolean": " true"}
    by_start = {starts.get(option.get("type", ""), ' "'): option for option in options}
    if depth > _MOST_DEPTH and " null" in by_start:
        return None
    option = yield from _choose(job, by_start)
    match option.get("type"):
        case _ if _choices([option]):
            return (yield from _value(job, option, definitions, depth))
        case "integer" | "number":
            return (yield from _number(job, whole=option["type"] == "integer"))
        case "array":
            return (yield from _array(job, option, definitions, depth + 1))
        case "object":
            return (yield from _object(job, option, definitions, depth + 1))
    return (yield from _string(job))


def _string(job: Job) -> Steps[str]:
    return (yield replace(job, opening=_spaced(job.opening) + '"', stop=(*job.stop, '"', "\n", "</"))).strip()


def _number(job: Job, *, whole: bool) -> Steps[float]:
    line = replace(job, stop=(*job.stop, "\n", ", ", "]", "}"), max_tokens=min(job.max_tokens, 24))
    numbers = _NUMBER.findall((yield line).rpartition("=")[2])
    if not numbers:  # It answered in words, so start the number for it with the digit that it finds likeliest.
        digit = yield replace(job, opening=f"{job.opening} ", choices=tuple("0123456789"))
        numbers = _NUMBER.findall(digit + (yield replace(line, opening=f"{job.opening} {digit}")))
    text = numbers[0].replace(",", "")
    if "." not in text:
        return int(text)
    return round(float(text)) if whole else float(text)


def _array(job: Job, schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> Steps[list[Any]]:
    fixed = schema.get("prefixItems", [])
    least = schema.get("minItems", 0)
    most = max(least, min(schema.get("maxItems", _MOST_ITEMS), _MOST_ITEMS if depth <= _MOST_DEPTH else 0))
    items: list[Any] = []
    while len(items) < most:
        so_far = _spaced(job.opening) + _json(items)[:-1]
        if len(items) >= max(least, 1) and not (yield from _goes_on(job, so_far, "]")):
            break
        item_schema = fixed[len(items)] if len(items) < len(fixed) else schema.get("items")
        item = yield from _value(replace(job, opening=so_far + "," * bool(items)), item_schema, definitions, depth)
        if len(items) >= least and (item == "" or items[-2:] == [item, item]):
            break
        items.append(item)
    return items


def _object(job: Job, schema: dict[str, Any], definitions: dict[str, Any], depth: int) -> Steps[dict[str, Any]]:
    properties = schema.get("properties", {})
    values: dict[str, Any] = {}
    for name in properties or [None] * (_MOST_ITEMS if depth <= _MOST_DEPTH else 0):
        so_far = _spaced(job.opening) + _json(values)[:-1]
        if name is None and values and not (yield from _goes_on(job, so_far, "}")):
            break
        so_far += "," * bool(values)
        key = name or (yield from _string(replace(job, opening=so_far)))
        if not key or key in values:
            break
        child = properties.get(key, schema.get("additionalProperties"))
        values[key] = yield from _value(
            replace(job, opening=f"{_spaced(so_far)}{_json(key)}:"), child, definitions, depth
        )
    return values


def _goes_on(job: Job, so_far: str, closer: str) -> Steps[bool]:
    """Ask whether a list or a mapping has another entry."""
    stem = so_far.rstrip('"]}')  # Closing marks merge into one token, so the choice must start before them.
    tail = so_far[len(stem) :]
    return (yield from _choose(replace(job, opening=stem), {f"{tail},": True, tail + closer: False}))


def _spaced(text: str) -> str:
    return text if text.endswith(("[", "{")) else f"{text} "


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
