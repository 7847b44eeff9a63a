"""Chooses the parts of a file that the model is shown, and words the problem."""

from __future__ import annotations

import ast
import math
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence

from aupair_dspy.errors import DataError

from ..syntax import used
from .runs import Check, Run
from .source import ASSIGNMENTS, FUNCTIONS, IMPORTS, Part, Source

SUSPECTS, SUSPECT_CHARACTERS, CONTEXT_CHARACTERS, LARGEST_PART = 6, 10_000, 3000, 60_000
FAILURES, FAILURE_CHARACTERS = 3, 1500


def words_of(checks: Mapping[str, Check]) -> set[str]:
    """Return the words in the code and the output of tests."""
    return {word for check in checks.values() for word in re.findall(r"\w+", f"{check.source} {check.text}")}


def frames(file: str, text: str) -> list[int]:
    """Return the lines of `file` in a traceback, the innermost last."""
    return [int(line) for line in re.findall(rf"(?<![\w/.-]){re.escape(file)}(?::|\", line )(\d+)", text)]


def choose(source: Source, file: str, failing: Mapping[str, Check], traced: Run, function: str | None) -> list[Part]:
    """Return the parts to show: the suspects, the likeliest first, and then what they use in the file.

    Raises:
        DataError: `function` is not in the file, or the likeliest part is too long for a prompt.
    """
    if function:
        ranked = [part for part in source.parts if re.search(rf"(^|\.){re.escape(function)}(\.|$)", part.title)]
        if not ranked:
            raise DataError(f"{file} defines no {function!r}. Give a name such as parse or Parser.feed.")
    else:
        scores = _suspicion(source, file, failing, traced)
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        ranked = [part for part in ranked if scores[part] >= scores[ranked[0]] / 8]
    if ranked and len(source.text(ranked[0])) > LARGEST_PART:
        raise DataError(f"{ranked[0].title} has more than {LARGEST_PART:,} characters. Name a smaller function.")
    suspects = ranked[:1] + _fitting(source, ranked[1:], SUSPECT_CHARACTERS)[: SUSPECTS - 1]
    context: list[Part] = []
    homes = {(), *(part.owners for part in suspects)}
    for _ in range(2):  # The second pass finds what a constant is made of.
        names = {name for part in suspects + context for name in _reads(part)}
        near = [part for part in source.parts if isinstance(part.node, (*IMPORTS, *ASSIGNMENTS)) and part.names & names]
        context += [part for part in near if part.owners in homes and part not in suspects + context]
    called = [part for part in source.parts if isinstance(part.node, FUNCTIONS) and part.owners in homes]
    direct = {name for part in suspects for name in _reads(part)}
    context += [part for part in called if part.names & direct and part not in suspects]
    return suspects + _fitting(source, context, CONTEXT_CHARACTERS)


def describe(source: Source, file: str, shown: Sequence[Part], failing: Mapping[str, Check]) -> str:
    """Word the problem: the code as it stands in the file, the failures, and the form of the answer."""
    parts = sorted({one for part in shown for one in (*part.owners, part)}, key=lambda part: part.start)
    code = ""
    for before, part in zip([None, *parts], parts, strict=False):
        close = before is None or before.end == part.start or before in part.owners
        code += "\n" * (not close) + source.text(part)
        if isinstance(part.node, ast.ClassDef) and part.end != part.node.end_lineno:
            code = code if any(part in one.owners for one in parts) else code.rstrip() + " ...\n"
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    likely = f" The failures point first to `{shown[0].title}`." if shown and shown[0].names else ""
    return (
        f"Fix the bug in the Python file {file}.{likely} These are the relevant parts of the file:\n\n"
        f"{fence}python\n{code}{fence}\n\n{failures(failing)}\n\n"
        "Reply with the complete corrected code of each function or statement that has to change, methods inside "
        "their class, and any new imports. Leave out what stays the same. Do not change or special-case the tests."
    )


def failures(failing: Mapping[str, Check]) -> str:
    """Word the first few failures, one for each test function."""
    first = {name.partition("[")[0]: name for name in reversed(list(failing))}
    told = [name for name in failing if name in first.values()][:FAILURES]
    texts = [
        "\n".join(filter(None, [f"FAILED {name[:200]}", clip(textwrap.dedent(failing[name].source), 800)]))
        + f"\n{clip(failing[name].text, FAILURE_CHARACTERS)}"
        for name in told
    ]
    return "\n\n".join(texts + [f"{len(failing) - len(told)} more tests fail."] * (len(failing) > len(told)))


def clip(text: str, size: int) -> str:
    """Cut long lines, and then the middle out of a long text."""
    text = "\n".join(line if len(line) < 300 else line[:300] + "..." for line in text.strip().split("\n"))
    return text if len(text) <= size else f"{text[: size // 3]}\n...\n{text[size // 3 - size :]}"


def _suspicion(source: Source, file: str, failing: Mapping[str, Check], traced: Run) -> dict[Part, float]:
    """Score the parts that may be at fault.

    A wrong return value leaves no traceback in the file, so the main sign is a line that failing tests run and passing
    ones do not (the Ochiai coefficient). A place in a traceback and a mention in a failing test add to that.
    """
    ran = [traced.lines[name] or (traced.lines[""] if check.group else set()) for name, check in failing.items()]
    failed = Counter(line for lines in ran for line in lines)
    passed = Counter(line for name in traced.having("passed") for line in traced.lines[name])
    traces = [found for check in failing.values() if (found := frames(file, check.text))]
    innermost, entered = {found[-1] for found in traces}, {line for found in traces for line in found}
    words, scores = words_of(failing), {}
    for part in source.parts:
        lines = range(part.start + 1, part.end + 1)
        if isinstance(part.node, FUNCTIONS):  # Its head runs on import, which says nothing.
            body = range(part.node.body[0].lineno, part.end + 1)
            counts = [(failed[line], passed[line]) for line in body if failed[line]]
        else:
            counts = []
        score = max((bad / math.sqrt(len(ran) * (bad + good)) for bad, good in counts), default=0.0)
        score += 0.4 * (not innermost.isdisjoint(lines)) + 0.1 * (not entered.isdisjoint(lines))
        if part.names & words and not isinstance(part.node, IMPORTS) and (score or words.issuperset(part.scope)):
            score += 0.2 if score or not isinstance(part.node, FUNCTIONS) else 0.1
        if score := score + 10 * (source.error_line in lines):
            scores[part] = score
    # With no sign at all, the fault is in what ran on import, such as a constant that another module reads.
    return scores or dict.fromkeys(sorted(source.parts, key=lambda part: not isinstance(part.node, ASSIGNMENTS)), 1.0)


def _reads(part: Part) -> set[str]:
    if isinstance(part.node, ast.ClassDef):  # A class stands for its attributes.
        return {one.id for inner in part.node.body if isinstance(inner, ASSIGNMENTS) for one in _names(inner)}
    return used(part.node) | {one.attr for one in ast.walk(part.node) if isinstance(one, ast.Attribute)}


def _names(node: ast.AST) -> list[ast.Name]:
    return [one for one in ast.walk(node) if isinstance(one, ast.Name)]


def _fitting(source: Source, parts: Sequence[Part], room: int) -> list[Part]:
    kept = []
    for part in parts:
        if (size := len(source.text(part))) <= room:
            kept.append(part)
            room -= size
    return kept
