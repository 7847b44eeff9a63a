"""Answers as rows of CSV or JSON Lines."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from aupair_dspy.cli.messages import describe, inert

if TYPE_CHECKING:
    import dspy

    from aupair_dspy.workflow import Reply

_STANDING = ("accepted", "agreement", "error")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|\t")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.I)


def record(problem: Mapping[str, Any], reply: Reply) -> dict[str, Any]:
    """Return a problem with its answer or its error."""
    if reply.prediction is None:
        return {"problem": problem, "answer": None, "error": reply.error and describe(reply.error)}
    outcome = reply.prediction.aupair
    return {
        "problem": problem,
        "answer": dict(reply.prediction),
        "error": None,
        "accepted": outcome.accepted,
        "agreement": outcome.agreement,
        "feedback": outcome.attempts[outcome.winner].verdict.feedback,
        "attempts": len(outcome.attempts),
        "calls": outcome.calls,
        "cost": outcome.cost,
    }


def write_json(stream: TextIO, found: Mapping[str, Any]) -> None:
    """Write a record as one line of ASCII."""
    from aupair_dspy.plain import plain

    stream.write(json.dumps(plain(found)) + "\n")


class Table:
    """Writes records as CSV: the problem's own columns, the outputs, and how the answer stands."""

    def __init__(self, stream: TextIO, problems: Sequence[dspy.Example], outputs: Sequence[str]) -> None:
        self._writer, self._outputs = csv.writer(stream, lineterminator="\n"), outputs
        self._given = list(dict.fromkeys(name for problem in problems for name in problem))
        ours = [*outputs, *_STANDING]
        self._writer.writerow(map(_cell, [*(f"given_{name}" if name in ours else name for name in self._given), *ours]))

    def write(self, found: Mapping[str, Any]) -> None:
        """Write one row."""
        values = [*map(found["problem"].get, self._given), *map((found["answer"] or {}).get, self._outputs)]
        self._writer.writerow(map(_cell, [*values, *map(found.get, _STANDING)]))


def _cell(value: Any) -> str:
    """Return a value as text that a spreadsheet will not run as a formula, nor a terminal obey."""
    from aupair_dspy.plain import as_text

    text = "" if value is None else inert(as_text(value))
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
