"""Makes examples from the rows of any source."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aupair_dspy.data.fields import Fields, Row, quoted, refuse
from aupair_dspy.data.sources import Source, read_rows
from aupair_dspy.errors import DataError, SetupError

if TYPE_CHECKING:
    import dspy

logger = logging.getLogger(__name__)


def load_examples(
    source: Source,
    *,
    inputs: Sequence[str],
    labels: Sequence[str] | None = None,
    optional: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    lists: Sequence[str] = (),
    split: str | None = None,
    config: str | None = None,
    encoding: str = "utf-8",
) -> list[dspy.Example]:
    """Load examples, in the source's order and with their inputs set. Text is never retyped.

    Args:
        source: A CSV, TSV, JSON, JSON Lines or Parquet file; a `Dataset`, `DatasetDict` or list of dicts; a folder that
            `datasets` can load; or a hub name (`owner/name`, with `split`).
        inputs: The input fields. A column fits a field whatever its case, spaces, hyphens and underscores.
        labels: The label fields. By default every other column is one, named in lower case with underscores.
        optional: The inputs and labels that an example goes without where the column is absent or the cell is blank.
        columns: The source's name for each field that it calls something else, such as `{"sql": "Gold query"}`.
        lists: The fields in which text that starts with `[` is a JSON list, such as tests in a spreadsheet's cell.
        split: Which split to load from a source that has several.
        config: Which config to load from a hub data set or a folder.
        encoding: The encoding of a text file.

    Raises:
        DataError: The source is absent, empty, broken or ambiguous. The message names the rows and the causes.
        SetupError: The arguments contradict each other.
    """
    import dspy

    inputs, lists = _names(inputs), _names(lists)
    fields = _fields(inputs, None if labels is None else _names(labels), _names(optional), columns or {}, lists)
    examples, problems = [], []
    blanks: dict[str, list[str]] = {}
    for place, record in _read(source, fields, split, config, encoding):
        if all(_is_blank(record.get(name)) for name in inputs):
            needed = [name for name in inputs if name in fields.required] or inputs
            problems.append(f"{place}: {quoted(needed)} is blank. Fill it in or delete the row.")
        for name in fields.required:
            if _is_blank(record[name]):
                blanks.setdefault(name, []).append(place)
        try:
            record |= {name: _as_list(name, record[name]) for name in lists if name in record}
        except DataError as error:
            problems.append(f"{place}: {error}")
        examples.append(dspy.Example(record).with_inputs(*(name for name in inputs if name in record)))
    refuse([f"{_title(source)}: {problem}" for problem in problems])
    for name, places in blanks.items():
        shown = ", ".join(places[:5]) + (f" and {len(places) - 5} more" if len(places) > 5 else "")
        logger.warning("%s: %r is blank in %s.", _title(source), name, shown)
    return examples


def read_records(
    source: Source, fields: Fields, *, split: str | None = None, config: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each row's values by field, for a loader that builds its own examples. See `load_examples`."""
    return (record for _, record in _read(source, fields, split, config, "utf-8"))


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _fields(
    inputs: list[str], labels: list[str] | None, optional: list[str], columns: Mapping[str, str], lists: list[str]
) -> Fields:
    if both := [name for name in labels or () if name in inputs]:
        raise SetupError(f"{quoted(both)} cannot be both an input and a label. Remove it from one of them.")
    if all(name in optional for name in inputs):
        raise SetupError("Name at least one input that is not optional, such as inputs=['question'].")
    named = list(dict.fromkeys([*inputs, *([*columns, *lists, *optional] if labels is None else labels)]))
    for option, names in {"optional": optional, "columns": columns, "lists": lists}.items():
        if unknown := [name for name in names if name not in named]:
            order = " Its keys are fields, and its values are the source's columns." if option == "columns" else ""
            raise SetupError(f"{option}= names {quoted(unknown)}, which is not in inputs= or labels=.{order}")
    return Fields([name for name in named if name not in optional], optional, columns, others=labels is None)


def _title(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else f"The {type(source).__name__}"


def _read(source: Source, fields: Fields, split: str | None, config: str | None, encoding: str) -> Iterator[Row]:
    try:
        yield from _select(read_rows(source, fields, split=split, config=config, encoding=encoding), fields)
    except DataError as error:
        raise DataError(f"{_title(source)}: {error}") from error.__cause__


def _select(rows: Iterable[Row], fields: Fields) -> Iterator[Row]:
    """Yield the wanted fields of each row that has any filled in, and then raise for the rows that were unusable."""
    matches: dict[tuple[str, ...], dict[str, str]] = {}
    problems: list[str] = []
    found = False
    for place, row in rows:
        if not isinstance(row, Mapping) or not all(isinstance(name, str) for name in row):
            if row is not None:
                problems.append(f"{place}: expected an object with named fields, but found {quoted([row])}.")
            continue
        if all(map(_is_blank, row.values())):
            continue
        names = tuple(row)
        try:
            columns = matches[names] = matches.get(names) or fields.match(names)
        except DataError as error:
            problems.append(f"{place}: {error}")
            continue
        filled = {name for name, column in columns.items() if not _is_blank(row[column])}
        if filled:
            found = True
            kept = (name for name in columns if name in filled or name not in fields.optional)
            yield place, {name: row[columns[name]] for name in kept}
    refuse(problems if found else problems[:1] or ["it has no examples. Add rows, or check that it is the right one."])


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _as_list(name: str, value: object) -> object:
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        return json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        raise DataError(f'{name!r} is not a JSON list ({error}). Write it as ["...", "..."].') from None
