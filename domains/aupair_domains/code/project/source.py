"""A Python file as lines and as parts, each of which can be shown to the model and replaced by its answer."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..syntax import DEFINITIONS, bound, parse

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
IMPORTS = (ast.Import, ast.ImportFrom)
ASSIGNMENTS = (ast.Assign, ast.AnnAssign)


@dataclass(frozen=True, eq=False)
class Part:
    """A function with its decorators, the head of a class, or another statement of a module or class.

    Attributes:
        owners: The classes around it, the outermost first.
        start: The index of its first line.
        end: The index after its last line.
    """

    node: ast.stmt
    owners: tuple[Part, ...]
    start: int
    end: int

    @property
    def names(self) -> set[str]:
        """The names that it defines."""
        return bound(self.node) if isinstance(self.node, (*DEFINITIONS, *IMPORTS, *ASSIGNMENTS)) else set()

    @property
    def scope(self) -> list[str]:
        """The names of its owners."""
        return [min(owner.names) for owner in self.owners]

    @property
    def title(self) -> str:
        """Its dotted name."""
        return ".".join([*self.scope, min(self.names, default=f"line {self.start + 1}")])


class Source:
    """Python source. `lines` keep their ends, so joining them gives it back exactly.

    Raises:
        SyntaxError: It does not parse, even without the one function that holds the error.
    """

    def __init__(self, text: str, encoding: str = "utf-8") -> None:
        self.lines, self.encoding, self.error_line = split_lines(text), encoding, 0
        try:
            self.tree = parse(text)
        except SyntaxError as error:
            self.error_line = min(error.lineno or 1, len(self.lines))
            self.tree = parse("".join(_stubbed(self.lines, self.error_line - 1)))
        self.parts = list(parts_of(self.tree.body, self.lines))

    @classmethod
    def from_bytes(cls, content: bytes) -> Source:
        """Decode a file as Python would, by its coding line or byte order mark."""
        encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        return cls(content.decode(encoding), encoding)

    def text(self, part: Part) -> str:
        """Return a part's lines, each ending in a line feed."""
        return "".join(line.rstrip("\r\n") + "\n" for line in self.lines[part.start : part.end])


def split_lines(text: str) -> list[str]:
    """Split at the line ends that Python counts, and keep them."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)


def indent_of(line: str) -> str:
    """Return the blanks that a line starts with."""
    return line[: len(line) - len(line.lstrip(" \t"))]


def first_line(node: ast.stmt, lines: Sequence[str]) -> int:
    """Return the index of the line on which a statement starts, with its decorators."""
    decorators = getattr(node, "decorator_list", [])
    start: int = (decorators[0] if decorators else node).lineno - 1
    while decorators and not lines[start].lstrip().startswith("@"):
        start -= 1
    return start


def starts_line(node: ast.stmt, lines: Sequence[str]) -> bool:
    """Tell whether nothing stands before a statement on its line."""
    return node.col_offset <= len(indent_of(lines[node.lineno - 1]))


def parts_of(body: Sequence[ast.stmt], lines: Sequence[str], owners: tuple[Part, ...] = ()) -> Iterator[Part]:
    """Yield the parts in a body, in order. Docstrings, and statements that share a line, are not among them."""
    for place, node in enumerate(body):
        start, end = first_line(node, lines), node.end_lineno or node.lineno
        shares = not starts_line(node, lines) or any(later.lineno == end for later in body[place + 1 : place + 2])
        if (
            shares
            or isinstance(node, ast.Pass)
            or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        ):
            continue
        if isinstance(node, ast.ClassDef) and starts_line(node.body[0], lines):
            end = first_line(node.body[0], lines)
            while lines[end - 1].strip()[:1] in ("", "#"):
                end -= 1
            yield (head := Part(node, owners, start, end))
            yield from parts_of(node.body, lines, (*owners, head))
        elif not isinstance(node, DEFINITIONS) and any(isinstance(inner, DEFINITIONS) for inner in ast.walk(node)):
            for branch in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for name in ("body", "orelse", "finalbody"):
                    yield from parts_of(getattr(branch, name, ()), lines, owners)
        else:
            yield Part(node, owners, start, end)


def _stubbed(lines: list[str], error: int) -> list[str]:
    """Return the lines with an empty function, of the same name and length, in place of the one around `error`."""
    heads = [re.match(r"([ \t]*)(?:async )?def (\w+)", line) for line in lines[: error + 1]]
    if not (found := [(place, head) for place, head in enumerate(heads) if head]):
        return lines
    start, head = found[-1]
    outside = re.compile(rf"[ \t]{{0,{len(head[1])}}}[\w@]")
    end = next((place for place in range(start + 1, len(lines)) if outside.match(lines[place])), len(lines))
    while lines[end - 1].strip()[:1] in ("", "#"):
        end -= 1
    stub = [f"{head[1]}def {head[2]}():\n", *["\n"] * (end - start - 1)]
    stub[-1] = stub[-1].rstrip("\n") + f"{head[1]} pass\n"
    return [*lines[:start], *stub, *lines[end:]]
