"""Reads JSON and JSON Lines, whichever the file's name says. Every value keeps the type it was written with."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from aupair_dspy.data.fields import Fields, Row, quoted
from aupair_dspy.errors import DataError

_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(text: str, fields: Fields) -> dict[str, list[Row]]:
    """Return the rows of each list that an outer object holds, by its key, or else all the rows under `train`.

    Raises:
        DataError: The text is not JSON.
    """
    values = list(_values(text))
    if len(values) > 1:
        return {"train": values}
    whole = values[0][1]
    if isinstance(whole, list):
        return {"train": _numbered(whole)}
    if not isinstance(whole, dict):
        return {"train": values}
    if not fields.missing(whole):
        return {"train": _from_columns(whole) or values}
    lists = {key: rows for key, rows in whole.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)}
    fitting = {key: rows for key, rows in lists.items() if not fields.missing(rows[0])}
    return {key: _numbered(rows) for key, rows in (fitting or lists).items()} or {"train": values}


def _values(text: str) -> Iterator[tuple[str, Any]]:
    """Yield the JSON values that follow one another in the text, each with the line it starts on."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_unique)  # not strict: a string may span lines
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            within = f" in the value that starts on line {line}" if line != error.lineno else ""
            raise DataError(
                f"line {error.lineno}, column {error.colno}: not valid JSON{within} ({error.msg}). Look for a missing "
                "quote or bracket, a comma after the last item, a comment or a code fence."
            ) from None
        except RecursionError:
            raise DataError(f"line {line}: the JSON is nested too deeply. Flatten it.") from None
        except ValueError as error:
            raise DataError(f"in the value that starts on line {line}: {error}") from None
        yield f"line {line}", value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        values = quoted(value for name, value in pairs if name == key)
        raise ValueError(f"an object has the key {key!r} more than once, with {values}. Keep one.")
    return result


def _numbered(rows: list[Any]) -> list[Row]:
    return [(f"item {number}", row) for number, row in enumerate(rows, 1)]


def _from_columns(whole: dict[str, Any]) -> list[Row]:
    """Return the rows of an object that holds whole columns, as `DataFrame.to_json` and `to_dict` write, or none."""
    columns = list(whole.values())
    if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in columns):
        keys = dict.fromkeys(key for column in columns for key in column)
        return _numbered([{name: column[key] for name, column in whole.items() if key in column} for key in keys])
    if all(isinstance(column, list) for column in columns):
        if len(set(map(len, columns))) > 1:
            lengths = {name: len(column) for name, column in whole.items()}
            raise DataError(f"its columns differ in length: {lengths}. If it is one example, put it in a list.")
        return _numbered([dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)])
    return []
