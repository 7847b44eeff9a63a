"""Words for a failed test. They are short, and the same for the same answer, as they go into cached prompts."""

from __future__ import annotations

import ast
import os
import re
import signal
from collections.abc import Mapping
from typing import Any

from .instrument import Guarded, is_literal
from .sandbox import Limits, Result
from .syntax import lines_of, parse

WIDTH = 200


def steady(text: str) -> str:
    """Remove memory addresses and scratch paths."""
    text = re.sub(r" at 0x[0-9a-fA-F]+| id='\d+'", "", text)
    return re.sub(r"(?:/[\w.-]+){1,12}/aupair-\w+/work", ".", text).encode(errors="backslashreplace").decode()


def short(text: str, start: int = 0) -> str:
    """Cut text to a width that suits a prompt."""
    text = steady(text[:50_000])
    return ("..." if start else "") + text[start : start + WIDTH] + ("..." if len(text) > start + WIDTH else "")


def contrast(expected: str, got: str) -> str:
    """Set two values side by side, starting long ones near their first difference."""
    same = len(os.path.commonprefix([expected[:20_000], got[:20_000]]))  # noqa: RUF071
    start = same - 40 if same > WIDTH - 40 else 0
    return f"expected {short(expected, start)}, got {short(got, start)}"


def ending(result: Result, limits: Limits) -> str:
    """Say how a program ended that gave no account of itself."""
    if result.exceeded:
        return {
            "time": f"timed out after {limits.seconds:g} s",
            "memory": f"used more than {limits.memory_mb} MB of memory",
            "output": f"printed more than {limits.file_mb} MB",
            "disk": f"wrote more than {limits.disk_mb} MB of files",
        }[result.exceeded]
    if result.status < 0:
        return f"crashed ({signal.strsignal(-result.status)})"
    return f"exited with status {result.status}"


def raised(error: str, line: int | None, code: str) -> str:
    """Name an exception, and the line of the program that it came from."""
    lines = lines_of(code)
    place = f" on line {line} (`{short(lines[line - 1].strip())}`)" if line and 0 < line <= len(lines) else ""
    return f"raised {short(error.removesuffix(': '))}{place}"


def traceback_of(stderr: bytes, code: str) -> str:
    """Name the exception that ended a script, if standard error shows one."""
    text = stderr.decode(errors="replace")
    if not (frames := list(re.finditer(r'File "solution\.py", line (\d{1,9})', text))):
        return ""
    error = re.search(r"^\w.*", text[frames[-1].end() :].partition("\n")[2], re.MULTILINE)
    return raised(error[0], int(frames[-1][1]), code) if error else ""


def failed_statement(test: Guarded, line: int | None) -> ast.stmt | None:
    """Return the innermost statement of a test on that line."""
    statements = [node for node in ast.walk(parse(test.original)) if isinstance(node, ast.stmt)]
    around = [node for node in statements if node.lineno <= (line or 0) <= (node.end_lineno or 0)]
    return around[-1] if around else None


def mismatch(test: Guarded, statement: ast.stmt | None, notes: Mapping[str, Any]) -> str:
    """Say what a failed check expected and what came back."""
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1) if statement else range(0)
    values = {test.sites[site][1]: text for site, text in notes["values"] if test.sites[site][0] in lines}
    message = f" ({short(notes['message'])})" if notes["message"] else ""
    check = statement.test if isinstance(statement, ast.Assert) else None
    if isinstance(check, ast.Compare) and len(check.ops) == 1 and isinstance(check.ops[0], ast.Eq | ast.Is):
        sides = [check.left, *check.comparators]
        sources = [ast.get_source_segment(test.original, side) or "" for side in sides]
        got, expected = (values.get(source, source) for source in sources)
        return (contrast(got, expected) if is_literal(check.left) else contrast(expected, got)) + message
    facts = [f"`{short(source)}` was {short(text)}" for source, text in values.items()][:2]
    return (" and ".join(facts) or "the check failed") + message
