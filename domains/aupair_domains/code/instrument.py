"""Prepares the source of a test: checks that it can fail, and guards the values that it compares."""

from __future__ import annotations

import ast
import builtins
import re
import symtable
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from aupair_dspy.errors import DataError

from .syntax import DEFINITIONS, lines_of, parse, used

BUILTINS = frozenset(vars(builtins))
INDIRECT = frozenset({"eval", "exec", "globals", "locals", "vars", "dir", "open", "__import__"})
COMPARING = re.compile(r"assert[A-Z_]\w*|(is|all)close|approx|array_equal|eq|ne|count|index")
CHECKING = re.compile(r"assert\w*|raises|warns|fail\w*|exit")


@dataclass(frozen=True)
class Guarded:
    """A test that is ready to run.

    Attributes:
        original: The source as it was given.
        source: The same lines, with each compared value wrapped in `__guard__(value, site)`.
        sites: The line and text of each wrapped expression.
        builtins: The builtins that the test reads.
        imports: The modules that it always imports, but for `solution`.
        needs_names: Whether it reads names that only the answer can define.
        fixed_skips: Whether all conditions for skipping are independent of the answer.
    """

    original: str = ""
    source: str = ""
    sites: tuple[tuple[int, str], ...] = ()
    builtins: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    needs_names: bool = True
    fixed_skips: bool = False


@lru_cache(maxsize=2048)
def guard(source: str, *, pytest: bool = False) -> Guarded:
    """Prepare a block, or a pytest file. Raise `DataError`, with the rest of a sentence about it, if it is no test."""
    try:
        tree, names = parse(source), _free_names(source)
    except SyntaxError as error:
        raise DataError(f"does not compile: {error.msg} on line {error.lineno or 1}. Correct it.") from None
    nodes = _walk(tree)
    by_import = "solution" in _imports(nodes)
    if reason := _why_no_pytest(tree, nodes) if pytest else _why_no_block(tree, nodes):
        raise DataError(reason)
    if not names and not by_import:
        raise DataError(
            "never uses the answer, so it judges nothing. Use its names directly, or import it as `solution`."
        )
    needs_names = by_import or bool(names - BUILTINS - {"math"} or names & INDIRECT)
    text, sites = _wrap(source, dict(pair for node in nodes for pair in _compared(node)))
    imports = _imports(tree.body) - {"solution"}
    return Guarded(source, text, sites, BUILTINS & names, imports, needs_names, pytest and _fixed_skips(nodes))


def _imports(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """Return the imported modules. A star from `solution` adds nothing to the names that a test sees anyway."""
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    parts = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return frozenset(
        plain | {node.module or "" for node in parts if (node.module, node.names[0].name) != ("solution", "*")}
    )


def _walk(root: ast.AST) -> list[ast.AST]:
    """Like `ast.walk`, but quicker on the literals that tests mostly consist of."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, ast.List | ast.Tuple):
            nodes += [child for child in node.elts if not isinstance(child, ast.Constant)]
        elif not isinstance(node, ast.Constant | ast.Name):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _free_names(source: str) -> set[str]:
    """Return the names that are read but not bound. In `def check(f): ...; check(f)`, the second `f` is one."""
    scopes = [symtable.symtable(source, "<aupair>", "exec")]  # `parse` has silenced the warnings of this name.
    bound = {symbol.get_name() for symbol in scopes[0].get_symbols() if symbol.is_local()}
    read = set[str]()
    for scope in scopes:
        scopes += scope.get_children()
        read |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return read - bound


def _callee(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _checks(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        always = isinstance(node.test, ast.Tuple) or (isinstance(node.test, ast.Constant) and node.test.value)
        return not always
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Call) and bool(CHECKING.fullmatch(_callee(node))))


def _why_no_block(tree: ast.Module, nodes: list[ast.AST]) -> str:
    definitions = {node.name: node for node in tree.body if isinstance(node, DEFINITIONS)}
    if any(map(_checks, nodes)):
        pending: list[ast.AST] = [node for node in tree.body if not isinstance(node, DEFINITIONS)]
        for statement in pending:
            if any(map(_checks, ast.walk(statement))):
                return ""
            pending += [definitions.pop(name) for name in used(statement) if name in definitions]
        return (
            "cannot fail: its checks are in a function that it never calls. End it with the call, as in "
            "check(my_function), or give pytest source as one string instead of a list."
        )
    # A bare call is a test that the answer does not raise.
    calls = {_callee(node.value) for node in tree.body if isinstance(node, ast.Expr)} - BUILTINS - {""}
    if calls - set(definitions) and not any(isinstance(node, ast.Assert) for node in nodes):
        return ""
    return "cannot fail. Write it as `assert f(2) == 4`, with no brackets around a condition and its message."


def _why_no_pytest(tree: ast.Module, nodes: list[ast.AST]) -> str:
    if not any(isinstance(node, ast.FunctionDef) and node.name.startswith("test") for node in nodes):
        return "is a string, so it is read as pytest source, but has no test_ function. Give asserts as a list."
    return "" if any(map(_checks, nodes)) else "cannot fail. Put an assert in each test."


def _fixed_skips(nodes: list[ast.AST]) -> bool:
    conditional = [node for node in nodes if _callee(node) in ("skipif", "xfail", "skipIf", "skipUnless")]
    return all(used(node) <= {"pytest", *sys.stdlib_module_names, *BUILTINS} for node in conditional)


def _compared(node: ast.AST) -> list[tuple[ast.expr, bool]]:
    """Return the values that a node compares, each with whether it is searched by `in`."""
    if isinstance(node, ast.Compare):
        searched = [isinstance(operator, ast.In | ast.NotIn) for operator in node.ops]
        return list(zip([node.left, *node.comparators], [False, *searched], strict=True))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        return [(node.left, False), (node.right, False)]
    if isinstance(node, ast.Call) and COMPARING.fullmatch(_callee(node)):
        return [(argument, False) for argument in node.args]
    if isinstance(node, ast.Assert):
        value = node.test.operand if isinstance(node.test, ast.UnaryOp) else node.test
        return [(value, False)] if isinstance(value, ast.Call) and not COMPARING.fullmatch(_callee(value)) else []
    if isinstance(node, ast.JoinedStr):  # Python 3.11 gives no true positions inside an f-string.
        for child in ast.walk(node):
            vars(child)["in_string"] = True
    return []


def _wrap(source: str, values: dict[ast.expr, bool]) -> tuple[str, tuple[tuple[int, str], ...]]:
    """Insert the guards as text, which keeps the line numbers and is far quicker than `ast.unparse`."""
    lines = [line.encode() + b"\n" for line in lines_of(source)]
    data, starts = b"".join(lines), [0, 0]
    for line in lines:
        starts.append(starts[-1] + len(line))
    sites: list[tuple[int, str]] = []
    inserts = []
    for node, searched in values.items():
        if isinstance(node, ast.Starred | ast.GeneratorExp) or "in_string" in vars(node) or is_literal(node):
            continue
        start, end = starts[node.lineno] + node.col_offset, starts[node.end_lineno or 0] + (node.end_col_offset or 0)
        inserts += [(start, 0, b"(__guard__(("), (end, -start, b"),%d,%d))" % (len(sites), searched))]
        sites.append((node.lineno, data[start:end].decode()))
    pieces, done = [], 0
    for position, _, text in sorted(inserts):
        pieces += [data[done:position], text]
        done = position
    return b"".join([*pieces, data[done:]]).decode(), tuple(sites)


def is_literal(node: ast.expr) -> bool:
    """Tell whether an expression is written out in full, so that the answer has no part in its value."""
    return isinstance(node, ast.Constant) or not any(isinstance(child, ast.Name) for child in _walk(node))
