"""Reads CSV and TSV as spreadsheets save them. Every cell stays text.

The header is the first row that names the required columns, which also settles the separator. Counting separators
would not do: SQL and code hold more commas and semicolons than the table around them.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aupair_dspy.data.fields import Fields, Row, plain, refuse
from aupair_dspy.errors import DataError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # decoded text never holds a lone surrogate
_HEADER_WITHIN = 200  # lines that are not blank
_HEADER_HEIGHT = 10  # lines, for names that wrap
_QUOTED = r' *+"(?:[^"]++|"")*+" *+'
_QUOTING = 'Put double quotes around a cell that holds a separator or a line break, and write a quote inside it as "".'


@dataclass(frozen=True)
class _Record:
    place: str
    cells: list[str]
    text: str


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]


def read_table(text: str, fields: Fields) -> Iterator[Row]:
    """Yield the rows under the header.

    Raises:
        DataError: No header names the required columns, or some rows cannot be split into cells beyond doubt.
    """
    # The limit is process-wide and 128 kB by default, which one test input can exceed. It is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    header = _find_header(lines, fields)
    try:
        columns = fields.match(header.names)
    except DataError as error:
        raise DataError(f"row {header.line + 1}: {error}") from None
    first, *records = _records(lines, header)
    needed = max(header.names.index(columns[name]) for name in fields.required) + 1
    refuse(list(_misfits(records, first, header.separator, needed)))
    for record in records:
        if record.cells != first.cells:  # files that were joined repeat their header
            padding = [""] * (len(header.names) - len(record.cells))
            yield record.place, dict(zip(header.names, record.cells + padding, strict=False))


def _split(lines: Sequence[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of lines read so far, and a row's cells. Cells of several lines keep their indentation."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell if "\n" in cell else cell.strip() for cell in cells]


def _find_header(lines: list[str], fields: Fields) -> _Header:
    stated = re.match(r'"?sep=([^" \n])', lines[0], re.IGNORECASE)
    separators = (stated[1] if stated else "") + _SEPARATORS
    filled = (line for line, text in enumerate(lines) if text.strip())
    rows = [
        _Header(line, separator, next(_split(lines[line : line + _HEADER_HEIGHT], separator))[1])
        for line in itertools.islice(filled, _HEADER_WITHIN)
        for separator in separators
    ]
    fitting = [row for row in rows if not fields.missing(row.names)]
    if not fitting:
        nearest = min(rows, key=lambda row: (len(fields.missing(row.names)), not _is_like_header(row)))
        raise DataError(f"row {nearest.line + 1}: {fields.explain(nearest.names)}")
    header = fitting[0]
    if _named(header) == 1:
        # A title can be the very word that names the only required column.
        below = next((row.line for row in rows if row.line > header.line and _named(row) > 1), None)
        header = next((row for row in fitting if row.line == below and below <= header.line + 2), header)
    # A spreadsheet leaves the commas of a one-column file unquoted where its separator is a semicolon.
    return header if len(header.names) > 1 else _Header(header.line, _NO_SEPARATOR, header.names)


def _named(row: _Header) -> int:
    return sum(1 for name in row.names if plain(name))


def _is_like_header(row: _Header) -> bool:
    """Say whether a row has several cells, none of them a sentence. This only picks the row that a message shows."""
    return _named(row) > 1 and all(len(name) < 40 for name in row.names)


def _records(lines: list[str], header: _Header) -> Iterator[_Record]:
    """Yield the header and the rows that are not empty, numbered as a spreadsheet shows them."""
    separator = re.escape(header.separator)
    cell = rf'(?:{_QUOTED}|(?! *")[^{separator}\n]*+)'
    well_quoted = re.compile(rf"{cell}(?:{separator}{cell})*+\s*")
    start = header.line
    for row, (read, cells) in enumerate(_split(lines[header.line :], header.separator), header.line + 1):
        text = "".join(lines[start : header.line + read])
        place = f"row {row}" if row == start + 1 else f"row {row} (line {start + 1})"
        start = header.line + read
        if '"' in text and not well_quoted.fullmatch(text):
            # Google Sheets quotes nothing in a TSV file, so a cell may just begin with a quoted word.
            cells = [part.strip() for part in text.split(header.separator)]
            if len(cells) != len(header.names) or "\n" in text.strip() or not all(map(_is_bare, cells)):
                raise DataError(f"{place}: a quote is not closed, or text follows a closing quote. {_QUOTING}")
        if any(cell.strip() for cell in cells):
            yield _Record(place, cells, text)


def _is_bare(cell: str) -> bool:
    """Say whether the cell's quotes are plainly part of its text, as in `"Best" products`."""
    return cell.count('"') % 2 == 0 and not (cell.startswith('"') and cell.endswith('"'))


def _misfits(records: list[_Record], header: _Record, separator: str, needed: int) -> Iterator[str]:
    """Describe each row whose cells may have slipped into the wrong columns.

    Programs write rows of one width. In other files, a row may drop or add empty cells at its end, but that looks
    much like an unquoted separator pushing text into a column that is often empty.
    """
    width = len(header.cells)
    widths = {len(record.cells) for record in records}
    some_short = min(widths, default=width) < width
    sparse = {column for column in range(width) if not all(any(row.cells[column : column + 1]) for row in records)}
    prose = re.compile(rf"{re.escape(separator)} +[^\s{re.escape(separator)}]")  # as in `SELECT a, b`
    for record in records:
        cells = record.cells
        last = max(column for column, cell in enumerate(cells) if cell)
        wide, unnamed = len(cells) > width, not any(header.cells[last:])
        if len(cells) < needed or last >= width or (wide and len(widths) > 1 and last in sparse):
            count = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
            yield f"{record.place}: it has {count}, but the header has {width}. {_QUOTING}"
        elif (unnamed and some_short) or (
            (wide or unnamed or (some_short and last >= needed))
            and prose.search(re.sub(_QUOTED, "", record.text))
            and not prose.search(header.text)
        ):
            yield f"{record.place}: a {separator!r} in it seems to be part of a cell's text. {_QUOTING}"
