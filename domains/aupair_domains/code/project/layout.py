"""Makes an answer's lines look like those of the file, and keeps the file's own wherever they mean the same."""

from __future__ import annotations

import ast
import difflib
import re
import tokenize
from collections.abc import Callable, Sequence

from ..syntax import parse
from .source import indent_of


def statement(lines: Sequence[str]) -> ast.stmt | None:
    """Parse the lines of one statement, however far they are indented. They are numbered from 2."""
    indented = bool(lines and indent_of(lines[0]))
    try:
        node = parse(("if 1:\n" if indented else "\n") + "".join(lines)).body[0]
    except (SyntaxError, IndexError):
        return None
    return node.body[0] if indented and isinstance(node, ast.If) else node


def reindent(lines: Sequence[str], base: str, step: str, old: Sequence[str] = ()) -> list[str]:
    """Indent a statement by `base`, and each block in it by `step` more.

    The inside of a long string stays as it is, unless `old` has that string and only the indentation differs.
    """
    result, depth, starting, shift = list(lines), -bool(indent_of(lines[0])), True, (indent_of(lines[0]), base)
    known = {indent_of(lines[0]): base}
    strings, done = _strings(lines), 0
    inside = {row for start, end in strings for row in range(start + 1, end)}
    for token in tokenize.generate_tokens(iter(lines).__next__):
        row = token.start[0] - 1
        depth += (token.type == tokenize.INDENT) - (token.type == tokenize.DEDENT)
        starting |= token.type == tokenize.NEWLINE
        if not token.string.strip() or row < done or row in inside:
            continue
        done, indent = row + 1, indent_of(lines[row])
        if starting and token.type != tokenize.COMMENT:
            shift, starting = (indent, base + step * depth), False
            known[indent] = shift[1]
        if starting:
            result[row] = known.get(indent, shift[1] + step) + lines[row].removeprefix(indent)
        elif indent.startswith(shift[0]):
            result[row] = shift[1] + lines[row].removeprefix(shift[0])
    if indent_of(lines[0]) != base or result != list(lines):
        originals = {_words(old[start + 1 : end]): old[start + 1 : end] for start, end in _strings(old)}
        for start, end in strings:
            result[start + 1 : end] = originals.get(_words(lines[start + 1 : end]), lines[start + 1 : end])
    return result


def with_docstring(new: list[str], old: Sequence[str]) -> list[str]:
    """Give a function its old docstring back, if the answer drops it or if it holds doctests, which are tests."""
    before, after = _docstring(old), _docstring(new)
    if before and after and (kept := old[before]) and (not new[after] or ">>>" in "".join(kept)):
        return [*new[: after.start], *kept, *new[after.stop :]]
    return new


def merged(new: list[str], old: Sequence[str], line_end: str) -> list[str]:
    """Return lines that mean what `new` does, with the old line wherever only blanks, quotes or comments differ."""
    exact = _merge(new, old, line_end, lambda line: line.rstrip("\r\n"), comments=False)
    if _meaning(old) == _meaning(exact) is not None:
        return list(old)
    loose = _merge(new, old, line_end, _gist, comments=True)
    return loose if _meaning(loose) == _meaning(exact) is not None else exact


def _merge(new: list[str], old: Sequence[str], end: str, key: Callable[[str], str], *, comments: bool) -> list[str]:
    result: list[str] = []
    matcher = difflib.SequenceMatcher(None, list(map(key, old)), list(map(key, new)), autojunk=False)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        ours, theirs = old[old_start:old_end], [line.rstrip("\r\n") + end for line in new[new_start:new_end]]
        if kind == "equal":
            result += ours
        elif comments and all(map(_is_code, theirs)):  # The model left out the comments and blank lines here.
            code = [place for place, line in enumerate(ours) if _is_code(line)] or [len(ours)]
            result += [*ours[: code[0]], *theirs, *ours[code[-1] + 1 :]]
        else:
            result += theirs
    return [line if line.endswith(("\r", "\n")) else line + end for line in result]


def _is_code(line: str) -> bool:
    return line.strip()[:1] not in ("", "#")


def _gist(line: str) -> str:
    code = re.sub(r"\s+#[^'\"]*$", "", line) if _is_code(line) else line
    return indent_of(code) * bool(code.strip()) + "".join(code.split()).replace("'", '"')


def _meaning(lines: Sequence[str]) -> str | None:
    node = statement(lines)
    return ast.dump(node) if node else None


def _words(lines: Sequence[str]) -> tuple[str, ...]:
    return tuple(line.strip() for line in lines)


def _strings(lines: Sequence[str]) -> list[tuple[int, int]]:
    """Return the ranges of lines of the triple-quoted strings that take several."""
    node = statement(lines)
    strings = [one for one in ast.walk(node) if isinstance(one, ast.Constant | ast.JoinedStr)] if node else []
    spans = {(one.lineno - 2, (one.end_lineno or 0) - 1) for one in strings if one.end_lineno != one.lineno}
    return [
        (start, end) for start, end in sorted(spans) if re.search(r"'''|\"\"\"|\\$", "".join(lines[start:end]), re.M)
    ]


def _docstring(lines: Sequence[str]) -> slice | None:
    """Return where a function's docstring is, or would go."""
    node = statement(lines)
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    first = node.body[0]
    start = min(one.lineno for one in (first, *getattr(first, "decorator_list", ()))) - 2
    if first.col_offset > len(indent_of(lines[first.lineno - 2])):
        return None
    if ast.get_docstring(node) is not None:
        return slice(start, (first.end_lineno or 0) - 1)
    while not _is_code(lines[start - 1]):
        start -= 1
    return slice(start, start)
