"""Recovers the task from the prompt that a DSPy adapter wrote, and writes values back in that adapter's format."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy
from dspy import lm15
from pydantic_core import to_jsonable_python

_SYSTEM = re.compile(
    r"Your input fields are:\n(?P<inputs>.*?)\n?Your output fields are:\n(?P<outputs>.*?)\n"
    r"(?P<format>Output format \(replace placeholders\):|All interactions will be structured.*?)\n"
    r".*?In adhering to this structure, your objective is: (?P<instructions>.*)",
    re.DOTALL,
)
_FIELD = re.compile(
    r"^\d+\. `(\w+)` \(([^\n]*?)\):(.*?)(?=^\d+\. `|^ +Type description of|\Z)", re.MULTILINE | re.DOTALL
)
_NO_INSTRUCTIONS = re.compile(r"Given the fields [^\n]*, produce the fields [^\n]*`\.")
_REMINDER = re.compile(
    r"(?:\A|\n\n)(?:Output format \(replace placeholders\):\n|Respond with the corresponding output fields, |"
    r"Respond with a JSON object in the following order)"
)
TOOL_RESULT = "tool result"  # The key under which a case holds what the last tool call returned.
_PLAIN_TYPES = {kind.__name__: kind for kind in (str, int, float, bool)}


@dataclass(frozen=True)
class Field:
    """An input or output of the signature."""

    name: str
    description: str = ""
    annotation: Any = str

    @property
    def is_code(self) -> bool:
        """Whether its type is `dspy.Code`."""
        return isinstance(self.annotation, type) and issubclass(self.annotation, dspy.Code)


@dataclass(frozen=True)
class Task:
    """One call of a predictor. Values are text, and a demo holds only the fields that it was given."""

    adapter: dspy.Adapter
    instructions: str
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    demos: tuple[Mapping[str, str], ...]
    values: Mapping[str, str]

    def reply(self, outputs: Mapping[str, Any]) -> str:
        """Return the outputs as the adapter expects a model to write them."""
        fields: Any = {field.name: (field.annotation, dspy.OutputField()) for field in self.outputs}
        values = {field.name: self._safe(field, outputs[field.name]) for field in self.outputs}
        return str(self.adapter.format_assistant_message_content(dspy.make_signature(fields), values))

    def _safe(self, field: Field, value: Any) -> Any:
        """Keep a "<" in a value from being read as a tag. The XML adapter also takes JSON and fenced code."""
        if field.is_code:
            return f"```\n{value}\n```"
        if isinstance(value, list | dict) and isinstance(self.adapter, dspy.XMLAdapter):
            return _text(value).replace("<", r"\u003c")
        return value


def read_task(request: lm15.Request) -> Task | None:
    """Return the task behind a request, or `None` if DSPy's XML, chat or JSON adapter did not write it."""
    match = _SYSTEM.fullmatch(request.system) if isinstance(request.system, str) else None
    if not match or not (outputs := _fields(match["outputs"])) or request.messages[-1].role != "user":
        return None
    adapter: dspy.Adapter = dspy.XMLAdapter()
    if match["format"].startswith("All"):
        adapter = dspy.JSONAdapter() if "\nOutputs will be a JSON object" in match[0] else dspy.ChatAdapter()
    inputs = _fields(match["inputs"])
    *demos, values = _cases(request.messages, inputs, outputs, adapter)
    instructions = textwrap.dedent(match["instructions"]).strip()
    if _NO_INSTRUCTIONS.fullmatch(instructions):
        instructions = ""
    return Task(adapter, instructions, inputs, outputs, tuple(demos), values)


def text_of(parts: Iterable[Any]) -> str:
    """Return the text of a message's parts, the results of tools included. Media is refused."""
    texts = []
    for part in parts:
        if part.type == "text":
            texts.append(part.text)
        elif part.type == "tool_result":
            texts.append(text_of(part.content))
        elif part.type not in ("tool_call", "thinking"):
            raise lm15.UnsupportedFeatureError(f"The embedded model reads text, not {part.type}. Use another model.")
    return "\n".join(texts)


def _cases(
    messages: Sequence[lm15.Message], inputs: Sequence[Field], outputs: Sequence[Field], adapter: dspy.Adapter
) -> list[dict[str, str]]:
    """Return the values of each demo or earlier turn, and last those of the call itself."""
    cases: list[dict[str, str]] = []
    result: dict[str, str] = {}
    for message in messages:
        text = text_of(message.parts)
        if message.role == "user":
            end = max((reminder.start() for reminder in _REMINDER.finditer(text)), default=None)
            cases.append(result | _values(text[:end], inputs, xml=isinstance(adapter, dspy.XMLAdapter)))
            result = {}
        elif message.role == "tool":
            result = {TOOL_RESULT: text}
        elif cases:
            cases[-1].update(_answers(text, outputs, adapter) if text else {})
            if calls := [{"name": part.name, "args": part.input} for part in message.parts if part.type == "tool_call"]:
                names = (field.name for field in outputs if field.annotation is dspy.ToolCalls)
                cases[-1].update(dict.fromkeys(names, _text({"tool_calls": calls})))
    return cases


def _fields(listing: str) -> tuple[Field, ...]:
    # The prompt does not give the types inside a list or a pydantic model, so they come from the calling predictor.
    signature = getattr((dspy.settings.caller_modules or [None])[-1], "signature", None)
    declared = {name: field.annotation for name, field in getattr(signature, "fields", {}).items()}
    return tuple(
        Field(name, " ".join(description.split()), _PLAIN_TYPES.get(kind) or declared.get(name, str))
        for name, kind, description in _FIELD.findall(listing)
    )


def _values(text: str, fields: Sequence[Field], *, xml: bool) -> dict[str, str]:
    """Split a message into fields. They come in order, so a marker quoted within its own field stays text."""
    starts: list[tuple[str, int, int]] = []
    position = 0
    for field in fields:
        marker = f"<{field.name}>" if xml else f"[[ ## {field.name} ## ]]"
        after = rf"(?:(?<=</{starts[-1][0]}>)|(?<=<{starts[-1][0]} />))\n\n" if xml and starts else r"(?:\A|\n\n)"
        empty = f"|<{field.name} />" if xml else ""
        if found := re.compile(rf"{after}(?:{re.escape(marker)}{empty})(?=\n|\Z)").search(text, position):
            starts.append((field.name, found.start(), found.end()))
            position = found.end()
    ends = [start for _, start, _ in starts[1:]] + [len(text)]
    return {
        name: text[start:end].removesuffix(f"\n</{name}>" if xml else "").removeprefix("\n")
        for (name, _, start), end in zip(starts, ends, strict=False)
    }


def _answers(text: str, fields: Sequence[Field], adapter: dspy.Adapter) -> dict[str, str]:
    if isinstance(adapter, dspy.JSONAdapter):
        values = {name: _text(value) for name, value in json.loads(text).items()}
    elif isinstance(adapter, dspy.XMLAdapter):
        values = _values(text, fields, xml=True)
        for field in fields:
            if field.annotation is not str and values.get(field.name, "").startswith("<"):
                values[field.name] = _unnested(values[field.name], field)
    else:
        values = _values(text.rstrip().removesuffix("\n\n[[ ## completed ## ]]"), fields, xml=False)
    return {name: value for name, value in values.items() if not value.startswith("Not supplied for this ")}


def _unnested(xml: str, field: Field) -> str:
    """Turn a demo's nested XML into JSON, the form in which the model is asked for such values."""
    signature = dspy.make_signature({field.name: (field.annotation, dspy.OutputField())})
    try:
        return _text(dspy.XMLAdapter().parse(signature, f"<{field.name}>\n{xml}\n</{field.name}>")[field.name])
    except dspy.AdapterParseError:
        return xml


def _text(value: Any) -> str:
    plain = to_jsonable_python(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
