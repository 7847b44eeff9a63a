"""Reading Python source without running it."""

from __future__ import annotations

import ast
import re
import warnings
from functools import lru_cache

from aupair_dspy.parsing import undisturbed

MAX_CHARACTERS = 1_000_000
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str, *, strict: bool = False) -> ast.Module:
    """Parse source, raising `SyntaxError` for every kind of failure and warning of nothing.

    With `strict`, also raise for what only the compiler refuses, such as a `return` outside a function.
    """
    with undisturbed():
        warnings.filterwarnings("ignore", module="<aupair>")
        try:
            if strict:
                compile(source, "<aupair>", "exec", dont_inherit=True)
            return ast.parse(source, "<aupair>")
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError("invalid characters" if isinstance(error, ValueError) else "nested too deeply") from error


@lru_cache(maxsize=1)
def parse_shared(source: str) -> ast.Module:
    """Like `parse`, for a tree that will not be changed. An answer is read to find it, then again to judge it."""
    return parse(source)


def try_parse(source: str) -> ast.Module | None:
    """Parse source, or return `None`."""
    try:
        return parse(source)
    except SyntaxError:
        return None


def lines_of(source: str) -> list[str]:
    """Split at the line ends that Python counts, which are fewer than those of `str.splitlines`."""
    return re.split(r"\r\n?|\n", source)


def used(node: ast.AST) -> set[str]:
    """Return the names that are read anywhere in a node."""
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load)}


def binding(node: ast.AST) -> str | None:
    """Return the name that this very node binds."""
    if isinstance(node, ast.Name):
        return node.id if isinstance(node.ctx, ast.Store) else None
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    return node.name if isinstance(node, (*DEFINITIONS, ast.ExceptHandler)) else None


def bound(statement: ast.AST) -> set[str]:
    """Return the names that a statement binds in its own scope."""
    nodes = [statement] if isinstance(statement, DEFINITIONS) else ast.walk(statement)
    return {name for node in nodes if (name := binding(node))}


def reads_stdin(source: str) -> bool:
    """Tell whether source seems to read standard input."""
    return bool(re.search(r"(?<![\w.])input\(|\bstdin\b|\b(open|read)\(0\b|\bfileinput\b", source))
