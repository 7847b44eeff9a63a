"""Joins the code blocks of one reply into the program that it ends up proposing."""

from __future__ import annotations

import ast
import builtins
import textwrap
from typing import NamedTuple

from .syntax import DEFINITIONS, binding, bound, lines_of, reads_stdin, try_parse, used

DECLARATIONS = (*DEFINITIONS, ast.Import, ast.ImportFrom)


class Statement(NamedTuple):
    """A top-level statement, with the comments above it."""

    node: ast.stmt
    text: str


def assemble(blocks: list[list[Statement]]) -> list[Statement]:
    """Join the blocks that make up the program, leaving out examples of its use."""
    program: list[Statement] = []
    for block in blocks:
        imports = [isinstance(one.node, ast.Import | ast.ImportFrom) for one in block]
        values = [one.node for one in block if isinstance(one.node, ast.Assign)]
        setup = sum(imports) + len(values) == len(block)
        if is_program(block) or (setup and all(name.isupper() for node in values for name in bound(node))):
            program = _revise(program, block) if is_program(program + block) else program + block
        elif setup and not is_program(program):
            program += block
    return program


def statements_of(block: str) -> list[Statement] | None:
    """Split a block into statements, or return `None` if it does not parse."""
    if (tree := try_parse(block)) is None:
        return None
    lines, start = lines_of(block), 0
    statements = []
    for node in tree.body:  # A second statement on a line has no text of its own.
        end = node.end_lineno or node.lineno
        statements.append(Statement(node, "".join(line + "\n" for line in lines[start:end])))
        start = end
    return statements


def text_of(statements: list[Statement]) -> str:
    """Return the source of statements."""
    return "".join(statement.text for statement in statements).strip("\n") + "\n"


def _defines(node: ast.stmt) -> bool:
    """Tell a real definition from a test, a bare signature and any other statement."""
    if isinstance(node, ast.FunctionDef):
        stub = all(isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant) for part in node.body)
        checks = any(isinstance(part, ast.Assert) for part in node.body)
        return not stub and not (node.name.startswith("test") and checks and not node.args.args)
    return isinstance(node, DEFINITIONS) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda))


def is_program(block: list[Statement]) -> bool:
    """Tell a program from an example of its use."""
    return any(_defines(statement.node) for statement in block) or reads_stdin(text_of(block))


def _revise(draft: list[Statement], block: list[Statement]) -> list[Statement]:
    """Apply a later block to the program so far: what it defines counts, and what it leaves out is kept."""
    rebound = _names(block)
    script, was_script = reads_stdin(text_of(block)), reads_stdin(text_of(draft))
    drives = script and not all(isinstance(one.node, DECLARATIONS) for one in block)
    old = _survivors(draft, block, with_driver=was_script and not drives)
    if not old:
        return block
    # What needs the new definitions while loading has to follow them.
    late = [
        not isinstance(one.node, ast.FunctionDef) and bool(_needs(one.node) & rebound or reads_stdin(one.text))
        for one in old
    ]
    cut = late.index(True) if any(late) and not drives else len(old)
    joined = statements_of("\n\n".join(text_of(part) for part in (old[:cut], block, old[cut:]) if part)) or block
    # Functions and the code that feeds them input came apart, so the functions may be all that was asked for.
    return _guard_driver(joined) if was_script != drives else joined


def _survivors(draft: list[Statement], block: list[Statement], *, with_driver: bool) -> list[Statement]:
    """Return the definitions of a draft that a block does not replace, and whatever else either of them needs."""
    rebound = _names(block)
    variables = _names([one for one in draft if isinstance(one.node, ast.Assign | ast.AnnAssign)]) - rebound
    wanted = set().union(*(_needs(one.node) for one in block))
    known = _names(draft) | rebound | set(vars(builtins))
    kept: dict[int, Statement] = {}
    for _ in range(3):  # Further passes find what a function needs from below it, and what fills that in.
        for place, statement in reversed(list(enumerate(draft))):
            node, names, needs = statement.node, bound(statement.node), _needs(statement.node)
            if isinstance(node, (*DECLARATIONS, ast.Assign)) and names and names <= rebound:
                continue
            fills = (
                needs & variables & wanted and not needs & (rebound | {"print"}) and not isinstance(node, ast.Assert)
            )
            if (
                _defines(node)
                or with_driver
                or fills
                or (names - rebound) & wanted
                or ("*" in names and wanted - known)
            ):
                kept[place] = statement
                wanted |= needs
    return [kept[place] for place in sorted(kept)]


def _names(statements: list[Statement]) -> set[str]:
    return set().union(*(bound(statement.node) for statement in statements))


def _needs(node: ast.stmt) -> set[str]:
    """Return the names that a statement takes from outside itself."""
    declared = {name for child in ast.walk(node) if isinstance(child, ast.Global) for name in child.names}
    return used(node) - set(map(binding, ast.walk(node))) | declared


def _guard_driver(program: list[Statement]) -> list[Statement]:
    """Put the statements after the last definition under a `__main__` guard, which suits every form of test."""
    start = max((place + 1 for place, one in enumerate(program) if isinstance(one.node, DECLARATIONS)), default=0)
    while start < len(program) and isinstance(program[start].node, ast.Assign):
        if reads_stdin(program[start].text):
            break
        start += 1
    driver = text_of(program[start:])
    if not start or any(mark in driver for mark in ("__name__", '"""', "'''")):
        return program
    return program[:start] + (
        statements_of('if __name__ == "__main__":\n' + textwrap.indent(driver, "    ")) or program[start:]
    )
