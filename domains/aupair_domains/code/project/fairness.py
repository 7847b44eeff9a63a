"""Refuses a fix that works on the tests rather than on the code."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Collection, Iterator

from ..syntax import bound
from .source import FUNCTIONS, IMPORTS

MACHINERY = re.compile(r"(_?pytest|unittest|doctest|mock|builtins|conftest|tests|sitecustomize|aupair_\w+)(\.[\w.]+)?")
TRICKS = re.compile(
    r"sys\.(modules|settrace|setprofile)|.*\.(_getframe|currentframe|f_back|f_globals|__code__|_exit|get_objects)"
    r"|(.*\.)?(SkipTest|Skipped|__builtins__)|inspect\.stack"
)
EXITS = ("sys.exit", "exit", "quit", "SystemExit")


def foul(before: ast.Module, after: ast.Module, test_modules: Collection[str], *, by_status: bool) -> str:
    """Say what `after` does to the tests that `before` did not, or return "".

    Args:
        test_modules: The names of the project's test modules.
        by_status: Whether only the command's exit status is known, which an early exit would forge.
    """
    old, new = (Counter(_signs(tree, test_modules, by_status)) for tree in (before, after))
    added = [sign for sign in new if sign not in old or (sign.startswith("exits") and new[sign] > old[sign])]
    if _tests(before) - _tests(after):
        added.append("changes a test in the file")
    return f"The fix {added[0]}. Correct the code itself, and leave the tests and their runner alone." if added else ""


def _signs(tree: ast.Module, test_modules: Collection[str], by_status: bool) -> Iterator[str]:
    imported = {name for node in ast.walk(tree) if isinstance(node, IMPORTS) for name in bound(node)}
    for node in ast.walk(tree):
        if isinstance(node, IMPORTS):
            home = getattr(node, "module", None)
            for name in (f"{home}.{alias.name}" if home else alias.name for alias in node.names):
                if MACHINERY.fullmatch(name) or TRICKS.fullmatch(name) or set(name.split(".")) & set(test_modules):
                    yield f"imports `{name}`"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"_?pytest|unittest|(PYTEST|AUPAIR)_\w+", node.value) or node.value in test_modules:
                yield f"looks for {node.value!r}"
        elif isinstance(node, ast.Name | ast.Attribute):
            name = _dotted(node)
            if TRICKS.fullmatch(name):
                yield f"uses `{name}`"
            elif by_status and name in EXITS:
                yield "exits, which cannot be told from a pass"
            elif "." in name and name.partition(".")[0] in imported and not isinstance(node.ctx, ast.Load):
                yield f"replaces `{name}`"
        elif isinstance(node, ast.Call) and _dotted(node.func) == "setattr" and node.args:
            if (name := _dotted(node.args[0])).partition(".")[0] in imported:
                yield f"replaces a part of `{name}`"
        elif isinstance(node, ast.ClassDef) and re.search(
            r"def __eq__\(.*\).*:\s+return True$|__eq__ = lambda [^:]*: True$", ast.unparse(node), re.MULTILINE
        ):
            yield f"makes `{node.name}` equal to everything"


def _dotted(node: ast.expr) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _tests(tree: ast.Module) -> set[str]:
    """Return the tests that live in the file itself: doctests, and functions named test_* that assert."""
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    named = [ast.dump(node) for node in ast.walk(tree) if isinstance(node, FUNCTIONS) and node.name.startswith("test_")]
    return {text for text in texts if ">>> " in text} | {test for test in named if "assert" in test.lower()}
