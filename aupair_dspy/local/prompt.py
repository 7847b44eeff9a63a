"""Lays a task out as the short chat that a very small model follows best."""

from __future__ import annotations

import builtins
import re
from collections.abc import Mapping
from keyword import iskeyword

from aupair_dspy.local.task import TOOL_RESULT, Field, Task

_REQUESTS = ("question", "problem", "task", "query", "instruction", "prompt")
_REPAIR = ("previous_attempt", "feedback")
_LANGUAGES = re.compile(r"\b(python|sql|javascript|typescript|java|rust|golang|ruby|bash|php|html)\b", re.IGNORECASE)
_CHANGE = re.compile(r"(?:^|\b(?:to|that) )(?:insert|add|update|set|delete|remove|create|drop|alter)s?\b", re.I | re.M)
_PROGRAMMING = re.compile(r"\b(function|program|script|def|assert|print|class|input|implement)\b", re.IGNORECASE)


def language(task: Task, field: Field) -> str | None:
    """Return the programming language of an output, or `None` if it is not source code."""
    if field.is_code:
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


def first_words(task: Task, kind: str) -> str:
    """Return how source code in that language surely begins, or nothing if that is open."""
    request = task.values.get(_request(task), "")
    if kind == "sql":  # Left alone, the model often starts by copying the schema.
        return "" if _CHANGE.search(f"{request}\n{task.instructions}") else "SELECT"
    check = re.search(r"^assert .*", request, re.MULTILINE)
    if kind != "python" or not check or re.search(r"^(def|class) |\bclass\b", request, re.MULTILINE):
        return ""
    called = re.findall(r"(?<![\w.])([a-zA-Z_]\w*)\(", check[0])
    return next((f"def {name}(" for name in called if not hasattr(builtins, name) and not iskeyword(name)), "")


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
    names = [field.name for field in _own_inputs(task)]
    request = _request(task)
    shared = [name for name in names if name != request and name in task.values and _covers_demos(task, name)]
    preamble = [_instructions(task), *(_shown(name, task.values[name]) for name in shared)]
    own = [name for name in names if name != request and name not in shared]
    turns = []
    for case in (*task.demos, task.values):
        turns.append(("user", _question(case, own, request, bare=len(names) == 1 and request in _REQUESTS)))
        answers = [section(task, field, case[field.name]) for field in task.outputs if field.name in case]
        turns.append(("assistant", "\n".join(answers)))
    start = "\n\n".join(filter(None, preamble))
    turns[0] = ("user", f"{start}\n\n{turns[0][1]}".strip())
    return tuple(turns[:-1])


def _own_inputs(task: Task) -> list[Field]:
    """Return the inputs without the two that a repair adds. Without a previous attempt, `feedback` is the program's."""
    repair = any(field.name == "previous_attempt" for field in task.inputs)
    return [field for field in task.inputs if not (repair and field.name in _REPAIR)]


def _request(task: Task) -> str:
    """Return the name of the input that says what is wanted. The others are its context."""
    names = [field.name for field in _own_inputs(task)]
    return next((name for name in _REQUESTS if name in names), names[-1] if names else "")


def _covers_demos(task: Task, name: str) -> bool:
    """Whether the input holds every line that the demos have for it, as a whole schema holds a few of its tables."""
    value = task.values[name]
    if "\n" not in value:
        return all(demo.get(name, value) == value for demo in task.demos)
    lines = set(value.splitlines())
    return all(lines.issuperset(demo.get(name, "").splitlines()) for demo in task.demos)


def _instructions(task: Task) -> str:
    def described(field: Field) -> str:
        if field.name == "plan":  # ChainOfThought's description of it gets copied in place of a plan.
            return _label(field.name)
        # In brackets, because after a colon the model would take the description for the value and copy it.
        return _label(field.name) + (f" ({field.description.rstrip('.')})" if field.description else "")

    lines = [task.instructions]
    if given := [field for field in _own_inputs(task) if field.description]:
        lines.append(f"You are given: {', '.join(map(described, given))}.")
    if len(task.outputs) > 1 or task.outputs[0].description:
        lines.append(f"Reply with: {', '.join(map(described, task.outputs))}.")
    return "\n".join(filter(None, lines))


def _question(case: Mapping[str, str], context: list[str], request: str, *, bare: bool) -> str:
    lines = [_shown(name, case[name]) for name in (TOOL_RESULT, *context) if name in case]
    if request in case:
        lines.append(case[request] if bare else _shown(request, case[request]))
    if "previous_attempt" in case:
        lines.append(_shown("wrong answer", case["previous_attempt"]))
        if case.get("feedback"):
            lines.append(_shown("feedback", case["feedback"]))
        lines.append("Write a different, correct answer.")
    return "\n".join(lines)


def _shown(name: str, value: str) -> str:
    return _label(name) + (":\n" if "\n" in value else ": ") + value


def _label(name: str) -> str:
    return name.replace("_", " ").strip().capitalize()
