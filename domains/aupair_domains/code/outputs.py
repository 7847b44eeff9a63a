"""Compares what a program printed with what was expected."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Set
from itertools import zip_longest

from .feedback import contrast

NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
FRACTIONAL = re.compile(r"\.[0-9]|[eE][-+]")
TOKEN = re.compile(r"([^\s,;:=()\[\]{}]+)")


def trimmed(output: str) -> list[str]:
    """Return the lines without trailing blanks, and without the empty lines at the end."""
    return [line.rstrip() for line in output.rstrip().replace("\r\n", "\n").split("\n")]


def float_columns(outputs: Iterable[str]) -> frozenset[int]:
    """Return the places in a line at which some expected output has a float.

    Judges print a whole value there as `1`, where a right answer may print `1.000000`.
    """
    lines = (line for output in outputs if "." in output for line in trimmed(output))
    return frozenset(place for line in lines for place, token in enumerate(TOKEN.split(line)) if _is_float(token))


def difference(expected: str, printed: str, *, tolerance: float, floats: Set[int]) -> str:
    """Describe the first line that differs, or return "" if the outputs agree."""
    wanted, got = trimmed(expected), trimmed(printed)
    for number, (want, have) in enumerate(zip_longest(wanted, got), start=1):
        if want is None or have is None or not (want == have or _close(want, have, tolerance, floats)):
            where = f"on line {number} of the output, " if max(len(wanted), len(got)) > 1 else ""
            return where + contrast(
                "no more" if want is None else repr(want), "nothing" if have is None or got == [""] else repr(have)
            )
    return ""


def _is_float(token: str) -> bool:
    return bool(FRACTIONAL.search(token) and NUMBER.fullmatch(token))


def _close(expected: str, printed: str, tolerance: float, floats: Set[int]) -> bool:
    wanted = TOKEN.split(expected)
    got = TOKEN.split(printed, maxsplit=len(wanted))
    if len(wanted) != len(got):
        return False
    for place, (want, have) in enumerate(zip(wanted, got, strict=True)):
        if want == have:
            continue
        if not (NUMBER.fullmatch(want) and NUMBER.fullmatch(have)):
            return False
        if not (_is_float(want) or (_is_float(have) and place in floats and abs(float(want)) < 1 / (tolerance or 1))):
            return False
        # The margin lets two roundings of one value, such as 0.000001 and 0.000002, agree.
        margin = tolerance * (1 + 1e-6)
        if math.isinf(float(want)) or not math.isclose(float(want), float(have), rel_tol=margin, abs_tol=margin):
            return False
    return True
