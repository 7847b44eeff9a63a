"""Finds the SQL in a model's reply."""

from __future__ import annotations

import re

_QUOTED = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|(?<!\w)[eE]'(?:[^'\\]|\\.|'')*+'|"[^"]*+"|(?<!`)`[^`\n]++`(?!`)"""
    r"""|(?!(?<=[a-zI])'(?:[stdm]|ll|re|ve) )'[^']*+'"""  # The apostrophe of "it's" opens no string.
    r"""|\[(?:[^][\n'"]|(?<=\w)'(?=\w))*+\]|(?<!\w)(\$(?:[A-Za-z_]\w*)?\$).*?(?:\1|\Z)""",
    re.S,
)
_QUOTED_FENCE = re.compile(r"(?<!\w)'[^'\n]*```[^'\n]*'")
_QUERY = (
    r"""select\b|with\s+(?:recursive\s+)?(?:[\w@]+|"[^"]+"|`[^`]+`|\[[^]]+\])\s*(?:\([^()]*\)\s*)?"""
    r"(?:using\s+key\b|as\s*(?:not\s+)?(?:materialized\s*)?\()|values\s*\("
)
_OTHER = (
    r"(?:insert|replace|merge)\s+(?:or\s+\w+\s+)?into\b|delete\s+from\b|update\s+(?:\S+\s+){1,3}set\b"
    r"|(?:create|drop|alter)\s+(?:\w+\s+){0,3}(?:table|view|index|trigger|schema|database|function|macro|role|user)\b"
    r"|explain\s+(?:analyze|query|select|with|\()|copy\s*\("
)
_VERBS = (
    "abort|alter|analyze|attach|begin|call|checkpoint|comment|commit|copy|create|deallocate|declare|delete|detach"
    "|discard|do|drop|end|execute|explain|export|force|grant|import|insert|install|listen|load|lock|merge|notify"
    "|pragma|prepare|refresh|reindex|release|replace|reset|revoke|rollback|savepoint|set|show|start|truncate"
    "|update|use|vacuum"
)
_OPENING = re.compile(rf"[\s(]*+(?:{_VERBS}|select|with|values|from|table|pivot|unpivot|describe|summarize)\b", re.I)
_BARRED = re.compile(rf"[\s(;]*+(?:{_VERBS})\b", re.I)
_IS_QUERY = re.compile(rf"[\s(]*+(?:{_QUERY})", re.I)
# In prose, a statement starts a line, follows a colon, or is in capitals.
_IN_PROSE = re.compile(rf"(?:^|(?<=:)|(?-i:\b(?=[A-Z]{{4}})))[ \t(]{{0,40}}(?:{_QUERY}|{_OTHER})", re.I | re.M)
_FENCE = re.compile(r"(?:`{3,}|~{3,})(?:[ \t]*(?:\w*sql\w*|postgres|duckdb)\b|[\w+-]*(?=[ \t]*\r?\n))?", re.I)
_TAG = re.compile(r"<(sql|query|answer|code)>(?:\s*<\1>)*+(.*?)(?:</\1>|\Z)", re.I | re.S)
_ONE_LINE = re.compile(r"(?:SELECT|select) [^\n;`/]*+;?")
_INLINE = re.compile(r"`([^`]+)`")
_MENTION = re.compile(r"\s*select (?:statement|query|clause)\b(?!,| from)|[^\n]{0,200}[^:\n]:[ \t\r]*$", re.I | re.M)
_SENTENCE = re.compile(r"[ \t*#>]*+[A-Z](?:[a-z']+[:,]?| [a-z]+|'[a-z]+)(?: [^\n]*)?(?<!\d)[.:!?]\**[ \t\r]*$", re.M)
_REMARK = re.compile(
    r"[*#> ]*+(?:(?:This|That|These|The|It|Here|Hope|Let)(?:'s|,)? (?!as |from |like |in |is (?:not|null))[a-z]+ "
    r"|(?:Note|Explanation)\**:(?!:))"
)


def masked(sql: str) -> str:
    """Return text of the same length with blanks for comments and filler for strings and quoted names."""
    return _QUOTED.sub(lambda found: (" " if found[0][0] in "-/" else "@") * len(found[0]), sql)


def is_one_query(sql: str) -> bool:
    """Tell whether the text may be a single query. The engine has the last word; this makes refusals read alike."""
    code = masked(sql) if ";" in sql or "--" in sql or "/*" in sql else sql
    return bool(code.strip()) and ";" not in code and not _BARRED.match(code)


def extract_sql(reply: object) -> str:
    """Return the SQL in a reply, without fences, prose or the closing semicolon. Doing it twice changes nothing.

    Of several fenced queries the last counts. A second statement is kept, so that the answer is refused.
    """
    text = "" if reply is None else str(reply)
    while (shorter := _peel(text).strip()) != text:
        text = shorter
    return text


def _peel(text: str) -> str:
    if _ONE_LINE.fullmatch(text):
        return text.removesuffix(";")
    code = masked(text)
    is_code = _opens(code)
    visible = code if is_code else _QUOTED_FENCE.sub(lambda found: "@" * len(found[0]), text)
    if (end := visible.rfind("</think>")) >= 0:
        return text[end + len("</think>") :]
    if (block := _block(text, visible)) is not None:
        return block
    if is_code:
        return text[: _end(text, code)]
    return _in_prose(text)


def _in_prose(text: str) -> str:
    """Return the text from where its first statement starts, or else its longest query in backticks."""
    if text.startswith('"') and text.endswith('"') and _IS_QUERY.match(text, 1):
        return text[1:-1]
    for found in _IN_PROSE.finditer(_INLINE.sub(lambda found: "@" * len(found[0]), text)):
        if not _SENTENCE.match(text, found.start()) and not _MENTION.match(text, found.start()):
            return re.sub(r"(?<!\d)\.$", "", text[found.start() :])
    return max(filter(_IS_QUERY.match, _INLINE.findall(text)), key=len, default=text)


def _opens(code: str) -> bool:
    """Tell whether masked text starts with a statement, and not with a sentence such as "Select the names:"."""
    code = code.lstrip()
    opening = _OPENING.match(code)
    if not opening or _SENTENCE.match(code):
        return False
    if opening[0].isupper() or _IS_QUERY.match(code) or re.match(_OTHER, code, re.I):
        return True
    # "Use", "With" and the like also start prose.
    return not re.match(r"[A-Z][a-z]+(?:(?: [a-z',]+){3}| `)|[^\n;]*[^:]:\s", code)


def _block(text: str, visible: str) -> str | None:
    """Return the last fenced or tagged query, failing that the last such statement."""
    edges = [0, *(edge for fence in _FENCE.finditer(visible) for edge in fence.span()), len(text)]
    pieces = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    blocks = pieces[1::2] or [text[slice(*found.span(2))] for found in _TAG.finditer(visible)]
    if not blocks:
        return None
    # A lone fence may be the closing one, after an answer whose opening was prefilled.
    for choices, fits in ((blocks, _IS_QUERY.match), (blocks, _opens), (pieces[:1], _opens)):
        for block in reversed(choices):
            if fits(masked(block)):
                return block
    return None if _IN_PROSE.search(text) else blocks[-1]


def _end(text: str, code: str) -> int:
    """Return where the SQL ends and prose or a closing semicolon begins."""
    end = code.find(";")
    if end < 0:
        end = len(code)
    else:
        rest = code[end:].lstrip("; \t\r\n")
        if _opens(rest) or re.search(rf"(?:;|^)[ \t]*+(?:{_OTHER})", rest, re.I | re.M):
            return len(text)
    for line in re.finditer(r"(?<=\S)[ \t\r]*+(\n\s*+)", code[:end]):
        # No line of SQL ends as a sentence does, or starts as a remark does.
        if _SENTENCE.match(code, line.end()) or _REMARK.match(text, line.end()):
            return line.start()
    return end
