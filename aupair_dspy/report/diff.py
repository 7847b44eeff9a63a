"""The lines, and within them the words, that turn one text into another."""

from __future__ import annotations

import difflib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aupair_dspy.report.text import clip, counted

_CONTEXT = 6
_MOST_COMPARED = 500
"""Lines or words between a common start and a common end. Comparing takes quadratic time, so more differ as one."""
_MOST_LINES, _MOST_CHARACTERS = 200, 12_000

Piece = tuple[str, bool]
"""Some text, and whether to highlight it."""


class Line(NamedTuple):
    """A line of a diff. Its `kind` is "same", "old", "new", or "gap" for a remark on what is left out."""

    kind: str
    pieces: list[Piece]


def diff(old: str, new: str) -> list[Line]:
    """Return a unified diff of bounded size. Long unchanged stretches are the first thing to be left out."""
    lines, size = list[Line](), 0
    rest = _lines(old.split("\n"), new.split("\n"))
    for line in rest:
        lines.append(Line(line.kind, [(clip(text), marked) for text, marked in line.pieces]))
        size += sum(len(text) for text, _ in lines[-1].pieces)
        if len(lines) >= _MOST_LINES or size >= _MOST_CHARACTERS:
            break
    if more := sum(1 for _ in rest):
        lines.append(_gap(more, "more line"))
    return lines


def _lines(old: list[str], new: list[str]) -> Iterator[Line]:
    for same, before, after in _stretches(old, new):
        if same:
            yield from _abridged([Line("same", [(text, False)]) for text in before], _CONTEXT, "unchanged line")
            continue
        words = list(_stretches(*(re.findall(r"\w+|\s|.", "\n".join(side)) for side in (before, after))))
        # Where little is shared, marks on nearly every word would only be noise.
        shared = sum(len("".join(part).strip()) for alike, part, _ in words if alike)
        marking = 4 * shared >= min(len("".join(before)), len("".join(after))) > 0
        for kind, side, lines in (("old", 0, before), ("new", 1, after)):
            pieces = [("".join(parts[side]), marking and not alike) for alike, *parts in words]
            yield from _abridged(_split(kind, pieces) if lines else [], _MOST_LINES // 5, "line")


def _stretches(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[bool, Sequence[str], Sequence[str]]]:
    """Yield whether each stretch is the same on both sides, and its items on each. Together they make up both."""
    start = len(os.path.commonprefix([old, new]))  # type: ignore[type-var]
    end = len(os.path.commonprefix([old[start:][::-1], new[start:][::-1]]))  # type: ignore[type-var]
    before, after = old[start : len(old) - end], new[start : len(new) - end]
    if start:
        yield True, old[:start], new[:start]
    if max(len(before), len(after)) > _MOST_COMPARED:
        yield False, before, after
    else:
        for tag, a, b, c, d in difflib.SequenceMatcher(None, before, after).get_opcodes():
            yield tag == "equal", before[a:b], after[c:d]
    if end:
        yield True, old[-end:], new[-end:]


def _split(kind: str, pieces: list[Piece]) -> list[Line]:
    lines = [Line(kind, [])]
    for marked, group in itertools.groupby(pieces, key=lambda piece: piece[1]):
        for place, text in enumerate("".join(text for text, _ in group).split("\n")):
            if place:
                lines.append(Line(kind, []))
            if text:
                lines[-1].pieces.append((text, marked))
    return lines


def _abridged(lines: list[Line], ends: int, noun: str) -> list[Line]:
    hidden = len(lines) - 2 * ends
    return lines if hidden < 3 else [*lines[:ends], _gap(hidden, noun), *lines[-ends:]]


def _gap(count: int, noun: str) -> Line:
    return Line("gap", [(f"{counted(count, noun)} left out", False)])
