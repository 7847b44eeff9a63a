"""Finds the program in a model's reply."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .syntax import DEFINITIONS, MAX_CHARACTERS, bound, lines_of, reads_stdin, try_parse, used

MAX_BLOCKS = 100
OPENING = re.compile(r"(?:[ \t]*|[^`'\"#]*?(?:'\w[^`'\"#]*?)*[^`'\"\s] ?)(`{3,}+|~{3,}+) ?([\w+#.-]*+)[^`]*")
PYTHON = re.compile(r"(i?py(thon|py)?[\d.]*|code)?", re.IGNORECASE)
CODE_LINE = re.compile(
    r"""\s|$|[@#()\[\]{}'"]|\*?[\w.]++(\s*,\s*\*?[\w.]*+)*+(\s*[-+*/%|&^<>]*=|[(\[]|:\s*\S+\s*=)"""
    r"|(def|class|import|from|if|elif|else|for|while|try|except|finally|with|async|assert|return|raise|del|global)\b"
)
STRING = re.compile(r"\"\"\"|'''")
QUOTES_OLD_CODE = re.compile(
    r"\b(original|buggy|broken|old|previous|your|incorrect) (code|version|function|impl)", re.I
)
OFFERS_NEW_CODE = re.compile(r"\b(fix|correct|updat|revis|rewrit|improv|replac|should|actually|instead|use|try)", re.I)


class Statement(NamedTuple):
    """A top-level statement, with the comments above it."""

    node: ast.stmt
    text: str


def find_program(reply: object) -> str:
    """Return the program in a reply, which is text, a `dspy.Code` or `None`. A program is returned as it is."""
    reply = getattr(reply, "code", reply)
    text = reply if isinstance(reply, str) else ""
    for _ in range(8):  # Each round takes off one wrapping.
        if len(text) > MAX_CHARACTERS or _is_code(text) or (inner := _unwrap(text)) == text:
            break
        text = inner
    return text


def _unwrap(text: str) -> str:
    if wrapped := re.fullmatch(
        r"\s*(?:\ufeff|(`+)(?:python )?(?=[^\n]*\1\s*$)|<code>)(.*?)(?:`*|</code>)\s*", text, re.S
    ):
        return wrapped[2]
    if _is_code(flush := textwrap.dedent(text)):
        return flush
    if (answer := text.rpartition("</think>")[2]) != text and answer.strip():
        return answer
    lines = lines_of(text)
    fenced = list(islice(_fenced(lines), MAX_BLOCKS))
    blocks = [block for block in fenced if block.strip()] or list(islice(_between_prose(lines), MAX_BLOCKS))
    parsed = [_statements(block) for block in blocks]
    program = _assemble([block for block in parsed if block])
    broken = [block for block, statements in zip(blocks, parsed, strict=True) if statements is None]
    # Without fences, a part that does not parse is the program's own syntax error.
    if _is_program(program) and (fenced or not broken):
        return _text(program)
    if broken:
        return max(broken, key=len) if fenced else text
    calls = [block for block in blocks if "(" in block] or blocks
    return calls[-1] if calls else (re.findall(r"`((?:def|class) [^`]+)`", text) or [text])[-1]


def _assemble(blocks: list[list[Statement]]) -> list[Statement]:
    """Join the blocks that make up the program, leaving out examples of its use."""
    program: list[Statement] = []
    for block in blocks:
        imports = [isinstance(one.node, ast.Import | ast.ImportFrom) for one in block]
        values = [one.node for one in block if isinstance(one.node, ast.Assign)]
        setup = sum(imports) + len(values) == len(block)
        if _is_program(block) or (setup and all(name.isupper() for node in values for name in bound(node))):
            program = _revise(program, block) if _is_program(program + block) else program + block
        elif setup and not _is_program(program):
            program += block
    return program


def _is_code(text: str) -> bool:
    """Tell whether text parses, and not merely because a heading such as `Solution` is a name."""
    if (tree := try_parse(text)) is None:
        return False
    words = [node.value for node in tree.body if isinstance(node, ast.Expr)]
    words += [node.target for node in tree.body if isinstance(node, ast.AnnAssign) and not node.value]
    return not any(isinstance(word, ast.Name) and word.id.istitle() and text.count(word.id) == 1 for word in words)


def _fenced(lines: list[str]) -> Iterator[str]:
    """Yield the fenced blocks that may be Python, but for those that only quote the code being repaired."""
    place, found, lead_in = 0, False, ""
    while place < len(lines):
        line, place = lines[place], place + 1
        if not (opening := len(line) < 500 and OPENING.fullmatch(line)):
            lead_in = line.strip() or lead_in
            continue
        if not found and not opening[2] and not any(opening[1] in later for later in islice(lines, place, None)):
            before = "\n".join(lines[: place - 1])
            if _is_program(_statements(before) or []):  # The opening fence was part of the prompt.
                yield before
                return
        block, place = _until_fence(lines, place, opening[1])
        sentence = re.split(r"[.!?]\s", lead_in)[-1]
        quoted = found and QUOTES_OLD_CODE.search(sentence) and not OFFERS_NEW_CODE.search(sentence)
        lead_in = ""
        if PYTHON.fullmatch(opening[2]) and not quoted:
            found = found or "def " in block or reads_stdin(block)
            yield block


def _until_fence(lines: list[str], start: int, fence: str) -> tuple[str, int]:
    """Return a block and the place after it. A fence inside a long string does not end it."""
    quote = ""
    for end in range(start, len(lines)):
        line = lines[end].rstrip()
        if not quote and line.lstrip().startswith(fence):
            reopens = re.fullmatch(r"\s*[`~]+python\d?", line)
            return textwrap.dedent("\n".join(lines[start:end])), end if reopens else end + 1
        quote = _open_quote(line, quote)
        if not quote and line.endswith(fence) and "#" not in line:
            return textwrap.dedent("\n".join([*lines[start:end], line.rstrip(fence[0])])), end + 1
    if quote:  # The string was never closed, or was no string.
        end = next((end for end in range(start, len(lines)) if lines[end].strip() == fence), len(lines))
        return textwrap.dedent("\n".join(lines[start:end])), end + 1
    return textwrap.dedent("\n".join(lines[start:])), len(lines)


def _between_prose(lines: list[str]) -> Iterator[str]:
    block: list[str] = []
    quote = ""
    for line in [*lines, None]:
        if line is not None and (quote or (CODE_LINE.match(line) and not _is_sentence(line))):
            block.append(line)
            quote = _open_quote(line, quote)
            continue
        if "".join(block).strip():
            yield textwrap.dedent("\n".join(block)).strip("\n")
        block = []


def _is_sentence(line: str) -> bool:
    """Tell prose that starts like code, such as "f(x) returns the sum."."""
    return bool(re.match(r"[^\s#].*\b[a-z]+ [a-z]+ ?\w*\.$", line[-300:])) and not line[0].isspace() and "#" not in line


def _open_quote(line: str, quote: str) -> str:
    """Return the triple quote that is open after a line, given the one that was open before it."""
    for mark in STRING.findall(line):
        quote = "" if mark == quote else quote or mark
    return quote


def _statements(block: str) -> list[Statement] | None:
    if (tree := try_parse(block)) is None:
        return None
    lines, start = lines_of(block), 0
    statements = []
    for node in tree.body:  # A second statement on a line has no text of its own.
        end = node.end_lineno or node.lineno
        statements.append(Statement(node, "".join(line + "\n" for line in lines[start:end])))
        start = end
    return statements


def _text(statements: list[Statement]) -> str:
    return "".join(statement.text for statement in statements).strip("\n") + "\n"


def _defines(node: ast.stmt) -> bool:
    """Tell a real definition from a test, a bare signature and any other statement."""
    if isinstance(node, ast.FunctionDef):
        stub = all(isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant) for part in node.body)
        checks = any(isinstance(part, ast.Assert) for part in node.body)
        return not stub and not (node.name.startswith("test") and checks and not node.args.args)
    return isinstance(node, DEFINITIONS) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda))


def _is_program(block: list[Statement]) -> bool:
    return any(_defines(statement.node) for statement in block) or reads_stdin(_text(block))


def _revise(draft: list[Statement], block: list[Statement]) -> list[Statement]:
    """Apply a later block to the program so far: what it defines counts, and what it leaves out is kept."""
    rebound = set().union(*(bound(statement.node) for statement in block))
    wanted = set().union(*(used(statement.node) for statement in block))
    script = reads_stdin(_text(block))
    runs = any(not isinstance(one.node, (*DEFINITIONS, ast.Import, ast.ImportFrom)) for one in block)
    keeps_driver = reads_stdin(_text(draft)) and not (script and runs)
    kept: dict[int, Statement] = {}
    for _ in range(2):  # The second pass finds what an earlier function needs from further down.
        for place, statement in reversed(list(enumerate(draft))):
            node, names = statement.node, bound(statement.node)
            if names and names <= rebound:
                continue
            fills_table = not names and not isinstance(node, ast.Expr | ast.If | ast.Assert)
            if _defines(node) or keeps_driver or (names - rebound) & (wanted | {"*"}) or fills_table:
                kept[place] = statement
                wanted |= used(node)
    old = [kept[place] for place in sorted(kept)]
    if script and not reads_stdin(_text(draft)) and any(_defines(one.node) and bound(one.node) & wanted for one in old):
        block = _guard_driver(block)
    # What needs the new definitions while loading has to follow them.
    late = [not isinstance(one.node, ast.FunctionDef) and bool(used(one.node) & rebound) for one in old]
    cut = late.index(True) if any(late) and not (script and runs) else len(old)
    if keeps_driver:
        cut = min([cut, *(place for place, one in enumerate(old) if isinstance(one.node, ast.Expr | ast.If))])
    if not old:
        return block
    return _statements("\n\n".join(_text(part) for part in (old[:cut], block, old[cut:]) if part)) or block


def _guard_driver(block: list[Statement]) -> list[Statement]:
    """Guard the end of a block that feeds input to earlier functions, so that it suits every form of test."""
    closed = (*DEFINITIONS, ast.Import, ast.ImportFrom)
    start = max((place + 1 for place, one in enumerate(block) if isinstance(one.node, closed)), default=0)
    driver = _text(block[start:])
    if not driver.strip() or "__name__" in driver or STRING.search(driver):
        return block
    return block[:start] + (_statements('if __name__ == "__main__":\n' + textwrap.indent(driver, "    ")) or [])
