"""Lays a task out as the short chat that a very small model follows best."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import dspy

from aupair_dspy.local.task import Field, Task

X = os.environ.get("X", "").split(",")

_REQUESTS = ("question", "problem", "task", "query", "instruction", "prompt")
_REPAIR = {"previous_attempt": "Wrong answer", "feedback": "Error"}
_LANGUAGES = re.compile(r"\b(python|sql|javascript|typescript|java|rust|golang|ruby|bash|php|html)\b", re.IGNORECASE)
_PROGRAMMING = re.compile(r"\b(function|program|script|def|assert|print|class|input|implement)\b", re.IGNORECASE)


def language(task: Task, field: Field) -> str | None:
    """Return the programming language of an output, or `None` if it is not source code."""
    if isinstance(field.annotation, type) and issubclass(field.annotation, dspy.Code):
        return str(field.annotation.language).lower()
    words = field.name.lower().split("_")
    if field.annotation is not str or words[-1] not in ("sql", "python", "code", "program", "script", "query"):
        return None
    if named := _LANGUAGES.search(" ".join([*words, field.description])):
        return named[1].lower()
    text = " ".join([task.instructions, *task.values.values()])
    if words[-1] == "query":
        return "sql" if re.search(r"\b(SQL|CREATE TABLE)\b", text) else None
    if named := re.search(rf"\b(?:in|a|an) {_LANGUAGES.pattern}", text, re.IGNORECASE):
        return named[1].lower() if "assert " not in text else "python"
    return "python" if _PROGRAMMING.search(text) else None  # The code of an airport is not a program.


def heading(task: Task, field: Field) -> str:
    """Return what stands before an output's value in the model's reply."""
    label = f"{_label(field.name)}:" if len(task.outputs) > 1 else ""
    if kind := language(task, field):
        return f"{label}\n```{kind}\n".lstrip()
    return label or f"{_label(field.name)}:"


def section(task: Task, field: Field, value: str) -> str:
    """Return a finished output as it stands in the model's reply."""
    if language(task, field):
        code = re.sub(r"\A\s*```\w*\n(.*?)\n?```\s*\Z", r"\1", value, flags=re.DOTALL).strip("\r\n").rstrip()
        return f"{heading(task, field)}{code}\n```"
    return f"{heading(task, field)} {value.strip()}"


def chat(task: Task) -> tuple[tuple[str, str], ...]:
    """Return the turns, as (role, text), up to the model's reply.

    What all cases share is stated once and first, so that a batch reads it once.
    """
    names = [field.name for field in task.inputs if field.name not in _REPAIR]
    request = next((name for name in _REQUESTS if name in names), names[-1] if names else "")
    shared = [name for name in names if name != request and name in task.values and _covers_demos(task, name)]
    preamble = [_instructions(task), *(_shown(name, task.values[name]) for name in shared)]
    own = [name for name in names if name != request and name not in shared]
    turns = []
    for case in (*task.demos, task.values):
        turns.append(("user", _question(task, case, own, request)))
        answers = [section(task, field, case[field.name]) for field in task.outputs if field.name in case]
        turns.append(("assistant", "\n".join(answers)))
    start = "\n\n".join(filter(None, preamble))
    if "sys" in X and start:
        return (("system", start), *turns[:-1])
    turns[0] = ("user", f"{start}\n\n{turns[0][1]}".strip())
    if "smol" in X:
        turns.insert(0, ("system", "You are a helpful AI assistant named SmolLM, trained by Hugging Face"))
    return tuple(turns[:-1])


def _covers_demos(task: Task, name: str) -> bool:
    """Whether the input holds every line that the demos have for it, as a whole schema holds a few of its tables."""
    value = task.values[name]
    if "\n" not in value:
        return all(demo.get(name, value) == value for demo in task.demos)
    lines = set(value.splitlines())
    return all(lines.issuperset(demo.get(name, "").splitlines()) for demo in task.demos)


def _instructions(task: Task) -> str:
    lines = [task.instructions]
    for field in (*task.inputs, *task.outputs):
        if field.description and field.name not in _REPAIR:
            lines.append(f"{_label(field.name)}: {field.description}")
    if len(task.outputs) > 1:
        lines.append(f"Reply with: {', '.join(_label(field.name) for field in task.outputs)}.")
    return "\n".join(filter(None, lines))


def _question(task: Task, case: Mapping[str, str], context: list[str], request: str) -> str:
    parts = [_shown(name, case[name]) for name in context if name in case]
    wrong = [_shown(label, case[name]) for name, label in _REPAIR.items() if case.get(name, "").strip()]
    ask = []
    if request in case:
        ask = [case[request] if request in _REQUESTS and "label" not in X else _shown(request, case[request])]
    if "ask" in X:
        ask = ["Write a SQL query: " + ask[0]]
    if "after" in X and wrong:
        return "\n".join([*parts, *ask, *wrong, "Write a different, correct answer."])
    return "\n".join([*parts, *wrong, *ask])


def _shown(name: str, value: str) -> str:
    return f"{_label(name)}:{chr(10) if chr(10) in value else ' '}{value}"


def _label(name: str) -> str:
    return name.replace("_", " ").strip().capitalize()
