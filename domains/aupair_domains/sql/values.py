"""When two values are equal, and the fingerprint that answers vote with."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from itertools import chain
from typing import Any

from aupair_domains.sql.engines.base import Result, Row

TOLERANCE = 1e-6
ZERO = 1e-12
_MONEY_PLACES = 4
NUMBERS = (int, float, Decimal)
_PLAIN = {int, str, bytes, type(None)}


def plain_rows(rows: Sequence[Row]) -> Sequence[Row]:
    """Return the rows with values that can be hashed, and that are equal in Python where they are the same."""
    kinds = set(map(type, chain.from_iterable(rows))) - _PLAIN
    if not kinds or (kinds == {float} and all(v - v == 0 for row in rows for v in row if type(v) is float)):
        return rows
    return [tuple(map(_plain, row)) for row in rows]


def _plain(value: Any) -> Any:
    match value:
        case bool():
            return int(value)
        case float() | Decimal():
            return _number(value)
        case datetime():
            # Drivers give a timestamp in the session's time zone, which is where the engine compares it.
            return value.replace(tzinfo=None)
        case date():
            return datetime.combine(value, time())
        case list() | tuple():
            return ("list", *map(_plain, value))
        case dict():
            return ("map", *sorted(((_plain(key), _plain(each)) for key, each in value.items()), key=repr))
    return value if isinstance(value, Hashable) else ("other", repr(value))


def _number(value: float | Decimal) -> Any:
    if not math.isfinite(value):
        return ("number", str(value).lower().replace("infinity", "inf"))
    if isinstance(value, float):
        return value
    numerator, denominator = value.as_integer_ratio()
    if denominator == 1:
        return numerator
    return value if 10**_MONEY_PLACES % denominator == 0 else float(value)


def equal(a: Any, b: Any) -> bool:
    """Tell whether two plain values or rows count as equal.

    Integers and decimals of up to four places are exact. A float matches a number within one part in a million, or
    zero within 1e-12, except that a whole float stands for its integer when it meets one.
    """
    if a == b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(equal, a, b))
    if type(b) is float:
        a, b = b, a
    if type(a) is not float or type(b) not in NUMBERS or (type(b) is int and a.is_integer() and abs(a) < 2**53):
        return False
    if a == 0 or b == 0:
        return max(abs(a), abs(b)) <= ZERO
    return math.isclose(a, b, rel_tol=TOLERANCE)


def reach(number: Any) -> tuple[float, float]:
    """Return bounds that hold every number equal to this one."""
    if abs(number) <= ZERO:
        return -2 * ZERO, 2 * ZERO
    middle = float(number)
    return middle - abs(middle) * TOLERANCE * 1.01, middle + abs(middle) * TOLERANCE * 1.01


def bucketing(rows: Iterable[Row]) -> Callable[[Row], Row]:
    """Return a function that makes equal rows, among the given ones, identical. Rows that are near may be too."""
    values = list(chain.from_iterable(rows))
    starts: list[float] = []
    ends: list[float] = []
    for start, end in map(reach, sorted(set(_floats(values)))):
        if ends and start <= ends[-1]:
            ends[-1] = end
        else:
            starts.append(start)
            ends.append(end)
    if not starts:
        return tuple

    def bucket(value: Any) -> Any:
        if type(value) in NUMBERS:
            place = bisect_right(starts, value) - 1
            return starts[place] if place >= 0 and value <= ends[place] else value
        return tuple(map(bucket, value)) if type(value) is tuple else value

    look_up = {value: bucket(value) for value in set(values)}.__getitem__
    return lambda row: tuple(map(look_up, row))


def _floats(values: Iterable[Any]) -> Iterator[float]:
    for value in values:
        if type(value) is float:
            yield value
        elif type(value) is tuple:
            yield from _floats(value)


def fingerprint(result: Result) -> str:
    """Return a hash that ignores the order of rows and columns, and float digits after the sixth."""
    columns = [_spellings(column) for column in zip(*plain_rows(result.rows), strict=True)]
    # A column is known by what it holds, as its name and place are free.
    names = [_digest(sorted(column)) for column in columns]
    rows: Iterable[Sequence[str]]
    if len(set(names)) == len(names):
        rows = zip(*(column for _, column in sorted(zip(names, columns, strict=True))), strict=True)
    else:
        rows = (sorted(map(str.__add__, names, row)) for row in zip(*columns, strict=True))
    return _digest([str(result.width), *sorted(map("\t".join, rows))])


def _spellings(column: Row) -> list[str]:
    return list(map({value: _spelling(value) for value in set(column)}.__getitem__, column))


def _spelling(value: Any) -> str:
    if type(value) is tuple:
        return repr(list(map(_spelling, value)))
    if type(value) not in (float, Decimal):
        return repr(value)
    number = float(value)
    if not number.is_integer():
        number = float(f"{number:.13g}") if abs(number) > ZERO else 0.0
    if not number.is_integer():
        number = float(f"{number:.6g}")
    return repr(int(number) if number.is_integer() else number)


def _digest(lines: list[str]) -> str:
    return hashlib.blake2b("\n".join(lines).encode(), digest_size=16).hexdigest()
