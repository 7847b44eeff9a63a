"""The lines, and within them the words, that turn one text into another."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from aupair_dspy.report.text import clip, counted

_CONTEXT = 6
_MOST_COMPARED = 1500
"""Lines or words between a common start and a common end. Comparing takes quadratic time, so more differ as one."""
_ROOM = 16_000
"""Characters in a diff, where a line counts as at least `_SHORTEST`. One side of one change may take a third."""
_SHORTEST = 40

Piece = tuple[str, bool]
"""Some text, and whether to highlight it."""


class Line(NamedTuple):
    """A line of a diff. Its `kind` is "same", "old", "new", or "gap" for a remark on what is left out."""

    kind: str
    pieces: list[Piece]


def diff(old: str, new: str) -> list[Line]:
    """Return a unified diff of bounded size. Long unchanged stretches are the first thing to be left out."""
    lines = _lines(old.split("\n"), new.split("\n"))
    return _cut([Line(kind, [(clip(text), marked) for text, marked in pieces]) for kind, pieces in lines], _ROOM)


def _lines(old: list[str], new: list[str]) -> Iterator[Line]:
    for same, before, after in _stretches(old, new):
        if same:
            yield from _context([Line("same", [(text, False)]) for text in before])
            continue
        # As many lines on both sides were most likely changed one by one.
        if len(before) == len(after) <= _MOST_COMPARED:
            marked = list(map(_marked, before, after))
        else:
            marked = [_marked("\n".join(before), "\n".join(after))]
        for side, (kind, lines) in enumerate((("old", before), ("new", after))):
            if lines:
                yield from _cut([line for sides in marked for line in _split(kind, sides[side])], _ROOM // 3)


def _marked(old: str, new: str) -> list[list[Piece]]:
    """Return both texts, with the words that the other lacks highlighted."""
    words = list(_stretches(*(re.findall(r"\w+|\s|.", text) for text in (old, new))))
    # Where little is shared, marks on nearly every word would only be noise.
    shared = sum(len("".join(part).strip()) for alike, part, _ in words if alike)
    marking = 4 * shared >= min(len(old), len(new)) > 0
    return [[("".join(parts[side]), marking and not alike) for alike, *parts in words] for side in (0, 1)]


def _stretches(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[bool, Sequence[str], Sequence[str]]]:
    """Yield whether each stretch is the same on both sides, and its items on each. Together they make up both."""
    start = _agreeing(old, new)
    end = _agreeing(old[start:][::-1], new[start:][::-1])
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


def _agreeing(old: Sequence[str], new: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, old, new)))


def _split(kind: str, pieces: list[Piece]) -> list[Line]:
    lines = [Line(kind, [])]
    for marked, group in itertools.groupby(pieces, key=lambda piece: piece[1]):
        for place, text in enumerate("".join(text for text, _ in group).split("\n")):
            if place:
                lines.append(Line(kind, []))
            if text:
                lines[-1].pieces.append((text, marked))
    return lines


def _context(lines: list[Line]) -> list[Line]:
    hidden = len(lines) - 2 * _CONTEXT
    return lines if hidden < 3 else [*lines[:_CONTEXT], _gap(hidden, "unchanged line"), *lines[-_CONTEXT:]]


def _cut(lines: list[Line], room: int) -> list[Line]:
    for kept, line in enumerate(lines):
        if room <= 0:
            return [*lines[:kept], _gap(len(lines) - kept, "line")]
        room -= max(_SHORTEST, sum(len(clip(text)) for text, _ in line.pieces))
    return lines


def _gap(count: int, noun: str) -> Line:
    return Line("gap", [(f"{counted(count, noun)} left out", False)])
