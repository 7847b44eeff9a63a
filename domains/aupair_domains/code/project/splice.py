"""Puts an answer into the file. Its definitions replace their namesakes, and nothing that it leaves out is lost."""

from __future__ import annotations

import ast
import difflib
import re
from collections import Counter
from collections.abc import Collection, Sequence

from ..extraction import find_program
from ..syntax import DEFINITIONS, binding, parse, try_parse, used
from . import layout
from .source import FUNCTIONS, IMPORTS, Part, Source, first_line, indent_of, parts_of, split_lines


def find_answer(reply: object) -> str:
    """Return the code in a reply. Unlike a program, it may be indented, and adapters strip its first line."""
    text = getattr(reply, "code", reply)
    if isinstance(text, str) and text.startswith(("@", "def ", "async def ", "#")) and not try_parse(text):
        for indent in dict.fromkeys(re.findall(r"(?m)^([ \t]+)(?:@|def |async def )", text)):
            if try_parse(f"if 1:\n{indent}{text}"):
                return find_program(indent + text)
    return find_program(reply)


def splice(source: Source, answer: str, shown: Collection[Part], wanted: Collection[str], *, decorate: bool) -> str:
    """Return the text of the file with the answer in it.

    Args:
        shown: The parts that the model saw. They are preferred where a name has several meanings.
        wanted: Names that the tests use. A new definition is added only if they or the code need it.
        decorate: Whether a function that comes without decorators keeps its old ones.

    Raises:
        SyntaxError: The answer does not parse.
    """
    lines = split_lines(re.sub(r"\r\n?", "\n", answer).rstrip() + "\n")
    if (tree := try_parse("".join(lines))) is None and indent_of(lines[0]):
        lines.insert(0, "if 1:\n")
    parts = list(parts_of((tree or parse("".join(lines))).body, lines))
    editor, new = _Editor(source, shown, decorate), list[Part]()
    for part in parts:
        if any(owner in new for owner in part.owners) or _is_stub(part.node):
            continue
        if old := editor.namesake(part, "".join(lines[part.start : part.end])):
            editor.replace(old, part, lines[part.start : part.end])
        elif part.names and not any(_is_same(part, earlier) for earlier in editor.replaced.values()):
            new.append(part)
    needed = {word for part in (*source.parts, *editor.replaced.values()) for word in _words(part)}
    # A test's own variables are no reason to add the ones of an example of use.
    needed |= {name for part in new for name in part.names if name.isupper() or isinstance(part.node, DEFINITIONS)} & {
        *wanted
    }
    added: set[Part] = set()
    while more := [part for part in new if part not in added and _is_needed(part, needed)]:
        added.update(more)
        needed.update(word for part in more for word in _words(part))
    for part in sorted(added, key=new.index):
        editor.add(part, lines[part.start : part.node.end_lineno])
    return editor.text()


class _Editor:
    """Collects changes to a file, as new lines for ranges of old ones."""

    def __init__(self, source: Source, shown: Collection[Part], decorate: bool) -> None:
        self.source, self.shown, self.decorate = source, shown, decorate
        self.replaced: dict[Part, Part] = {}
        self.edits: dict[tuple[int, int], list[str]] = {}
        ends = Counter(line[len(line.rstrip("\r\n")) :] for line in source.lines if line.endswith(("\r", "\n")))
        self.line_end = max(ends, key=ends.__getitem__, default="\n")
        self.inner = [
            Part(node, part.owners, first_line(node, source.lines), node.end_lineno or 0)
            for part in shown
            if isinstance(part.node, FUNCTIONS)
            for node in ast.walk(part.node)
            if isinstance(node, FUNCTIONS) and node is not part.node
        ]

    def namesake(self, part: Part, text: str) -> Part | None:
        """Return the part of the file that a part of the answer stands for."""
        if isinstance(part.node, IMPORTS):
            found = [old for old in self.source.parts if isinstance(old.node, IMPORTS) and old.names <= part.names]
            found = [old for old in found if old in self.shown and not _imported(part, self.source)]
        elif part.names:
            found = [old for old in [*self.source.parts, *self.inner] if self._may_be(part, old)]
        else:
            found = [old for old in self.shown if type(old.node) is type(part.node) and not old.names]
            found = [old for old in found if self._likeness(old, text) > 0.5]
        taken = [old for old in self.replaced if not isinstance(old.node, ast.ClassDef)]
        found = [old for old in found if not any(old.start < one.end and one.start < old.end for one in taken)]
        if len(found) < 2:
            return found[0] if found else None

        def fit(old: Part) -> tuple[object, ...]:
            same = _decorators(old.node) == _decorators(part.node) != []
            return _is_method(old) == _is_method(part), same, self._likeness(old, text) + 0.2 * (old in self.shown)

        return max(found, key=fit)

    def replace(self, old: Part, part: Part, lines: list[str]) -> None:
        """Put the lines of `part` in the place of `old`."""
        self.replaced[old] = part
        start, base = old.start, indent_of(self.source.lines[old.start])
        if isinstance(part.node, ast.ClassDef) and part.end != part.node.end_lineno:
            if not (part.node.bases or part.node.keywords or part.node.decorator_list):
                return  # The head only says whose methods follow.
            if old.end == old.node.end_lineno:
                return
        if self.decorate and isinstance(old.node, DEFINITIONS) and not _decorators(part.node):
            start = old.node.lineno - 1
        before = self.source.lines[start : old.end]
        lines = layout.with_docstring(layout.reindent(lines, base, self._step(old), before), before)
        self.edits[start, old.end] = layout.merged(lines, before, self.line_end)

    def add(self, part: Part, lines: list[str]) -> None:
        """Insert a new import after the others, a member at the end of its class, and the rest before its use."""
        top, ends = self.source.tree.body, {end for start, end in self.edits if start < end}
        changed = [old for old in self.replaced if old.end in ends and not isinstance(old.node, IMPORTS)]
        owner = next((old for old, new in self.replaced.items() if new in part.owners[-1:]), None)
        if owner is None and _is_method(part):
            owner = next((old.owners[-1] for old in [*changed, *self.shown] if old.owners), None)
        base, gap = "", ["\n"] * (2 if isinstance(part.node, DEFINITIONS) else 0)
        if isinstance(part.node, IMPORTS):
            if _imported(part, self.source) or getattr(part.node, "module", "") == "__future__":
                return
            head = next((n for n, node in enumerate(top) if not isinstance(node, (*IMPORTS, ast.Expr))), len(top))
            place = top[head - 1].end_lineno or 0 if head else self._above(top[0]) if top else 0
        elif owner:
            base = indent_of(self.source.lines[owner.start]) + self._step(owner)
            place, gap = owner.node.end_lineno or 0, []
            self.edits.setdefault((place, place), []).append(self.line_end)
        elif changed:
            first = min(old.start for old in changed)
            place = self._above(next(node for node in top if (node.end_lineno or 0) > first))
        else:
            place, gap = len(self.source.lines), []
            self.edits.setdefault((place, place), []).extend([self.line_end] * 2)
        lines = layout.reindent(lines, base, self._step(owner or next(iter(self.shown), None))) + gap
        self.edits.setdefault((place, place), []).extend(line.rstrip("\n") + self.line_end for line in lines)

    def text(self) -> str:
        """Return the changed file. If it had no final line end, it has none now."""
        lines = list(self.source.lines)
        if open_ended := bool(lines) and not lines[-1].endswith(("\r", "\n")):
            lines[-1] += self.line_end
        for start, end in sorted(self.edits, reverse=True):
            lines[start:end] = self.edits[start, end]
        return "".join(lines).rstrip("\r\n") if open_ended else "".join(lines)

    def _may_be(self, part: Part, old: Part) -> bool:
        if old.names != part.names or isinstance(old.node, IMPORTS):
            return False
        if isinstance(old.node, ast.ClassDef) != isinstance(part.node, ast.ClassDef):
            return False
        if part.owners:
            return old.scope[-len(part.scope) :] == part.scope and old not in self.inner
        near = any(old.owners == one.owners for one in self.shown) and _is_method(part)
        return not old.owners or near or old in self.shown or old in self.inner

    def _likeness(self, old: Part, text: str) -> float:
        return difflib.SequenceMatcher(None, self.source.text(old).split(), text.split()).ratio()

    def _step(self, part: Part | None) -> str:
        """Return one level of indentation, as that part or else the file has it."""
        for one in [*filter(None, [part]), *self.source.parts]:
            for inner in getattr(one.node, "body", [])[:1]:
                outer, line = indent_of(self.source.lines[one.start]), self.source.lines[inner.lineno - 1]
                if step := indent_of(line).removeprefix(outer):
                    return step
        return "    "

    def _above(self, node: ast.stmt) -> int:
        """Return the place above a statement and its comments, but below the lines that must open a file."""
        place = first_line(node, self.source.lines)
        while place and re.match(r"#(?!!|.*coding[:=])", self.source.lines[place - 1]):
            place -= 1
        return place


def _words(part: Part) -> set[str]:
    """Return the names that a part takes from outside itself."""
    own = set(map(binding, ast.walk(part.node))) if isinstance(part.node, FUNCTIONS) else set()
    shared = {name for node in ast.walk(part.node) if isinstance(node, ast.Global) for name in node.names}
    members = {node.attr for node in ast.walk(part.node) if isinstance(node, ast.Attribute)}
    return used(part.node) - own | shared | {f".{name}" for name in members}


def _is_same(part: Part, other: Part) -> bool:
    return (part.title, _decorators(part.node)) == (other.title, _decorators(other.node))


def _is_needed(part: Part, needed: set[str]) -> bool:
    if isinstance(part.node, FUNCTIONS) and part.node.name.startswith("test") and not part.node.args.args:
        return False
    if _is_method(part) and (min(part.names).endswith("__") or f".{min(part.names)}" in needed):
        return True
    return bool(part.names & needed or part.owners)


def _is_method(part: Part) -> bool:
    return isinstance(part.node, FUNCTIONS) and [one.arg for one in part.node.args.args[:1]] in (["self"], ["cls"])


def _is_stub(node: ast.stmt) -> bool:
    """Tell a function whose body is `...`, by which a model means that it stays as it is."""
    return isinstance(node, FUNCTIONS) and ast.unparse(node.body[-1]) == "..."


def _decorators(node: ast.stmt) -> Sequence[str]:
    return [ast.dump(one) for one in getattr(node, "decorator_list", ())]


def _imported(part: Part, source: Source) -> bool:
    """Tell whether the file already has all that an import brings, from the same places."""

    def brought(node: ast.AST) -> set[tuple[object, ...]]:
        names = node.names if isinstance(node, IMPORTS) else []
        return {(getattr(node, "module", None), getattr(node, "level", 0), one.name, one.asname) for one in names}

    outside = [old.node for old in source.parts if not isinstance(old.node, DEFINITIONS)]
    defined = {
        name for old in source.parts if isinstance(old.node, DEFINITIONS) and not old.owners for name in old.names
    }
    have = {one for node in outside for inner in ast.walk(node) for one in brought(inner)}
    return brought(part.node) <= have or bool(part.names & defined)
