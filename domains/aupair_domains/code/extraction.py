"""Finds the program in a model's reply."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator
from itertools import islice

from .revision import assemble, is_program, statements_of, text_of
from .syntax import MAX_CHARACTERS, lines_of, parse_shared, reads_stdin

MAX_BLOCKS = 100
OPENING = re.compile(r"(?:[ \t]*|[^`'\"#]*?(?:'\w[^`'\"#]*?)*[^`'\"\s] ?)(`{3,}+|~{3,}+) ?([\w+#.-]*+)[^`]*")
PYTHON = re.compile(r"(i?py(thon|py)?[\d.]*|code)?", re.IGNORECASE)
CODE_LINE = re.compile(
    r"""\s|$|[@#()\[\]{}'"]|\*?[\w.]++(\s*,\s*\*?[\w.]*+)*+(\s*[-+*/%|&^<>]*=|[(\[]|:\s*\S+\s*=)"""
    r"|(print|def|class|import|from|if|elif|else|for|while|try|except|finally|with|async|assert|return|raise|del|global)\b"
)
STRING = re.compile(r"\"\"\"|'''")
QUOTES_OLD_CODE = re.compile(
    r"\b(original|buggy|broken|old|previous|your|incorrect) (code|version|function|impl)", re.I
)
OFFERS_NEW_CODE = re.compile(r"\b(fix|correct|updat|revis|rewrit|improv|replac|should|actually|instead|use|try)", re.I)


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
    bare = text.strip().removeprefix("\ufeff")
    if "\n" not in bare and bare.startswith("`") and bare.endswith("`"):
        return bare.strip("`").removeprefix("python ")
    if bare.startswith("<code>") or text.startswith("\ufeff"):
        return bare.removeprefix("<code>").removesuffix("</code>")
    if _is_code(flush := textwrap.dedent(text)):
        return flush
    if (answer := text.rpartition("</think>")[2]) != text and answer.strip():
        return answer
    lines = lines_of(text)
    fenced = list(islice(_fenced(lines), MAX_BLOCKS))
    blocks = [block for block in fenced if block.strip()] or list(islice(_between_prose(lines), MAX_BLOCKS))
    parsed = [statements_of(block) for block in blocks]
    program = assemble([block for block in parsed if block])
    broken = [block for block, statements in zip(blocks, parsed, strict=True) if statements is None]
    # Without fences, a part that does not parse is the program's own syntax error.
    if is_program(program) and (fenced or not broken):
        return text_of(program)
    if broken:
        return max(broken, key=len) if fenced else text
    calls = [block for block in blocks if "(" in block] or blocks
    return calls[-1] if calls else (re.findall(r"`((?:def|class) [^`]+)`", text) or [text])[-1]


def _is_code(text: str) -> bool:
    """Tell whether text parses, and not merely because a heading such as `Solution` is a name."""
    try:
        tree = parse_shared(text)
    except SyntaxError:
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
            if is_program(statements_of(before) or []):  # The opening fence was part of the prompt.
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
