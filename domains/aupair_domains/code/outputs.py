"""Compares what a program printed with what was expected."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, zip_longest

from .feedback import contrast

NUMBER = re.compile(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?")
FRACTIONAL = re.compile(r"\.[0-9]|[eE][-+]")
TOKEN = re.compile(r"([^\s,;:=()\[\]{}]+)")


class Comparison:
    """How the outputs of one problem are compared, which depends on what all of its expected outputs look like."""

    def __init__(self, outputs: Sequence[str], *, tolerance: float, strict_lines: bool) -> None:
        self.outputs, self.tolerance, self.strict_lines = outputs, tolerance, strict_lines

    def difference(self, expected: str, printed: str) -> str:
        """Describe the first line that differs, or return "" if the outputs agree."""
        wanted, got = _lines(expected), _lines(printed, most=len(expected) + 1)
        if (mismatch := self._mismatch(wanted, got)) is None:
            return ""
        if len(got) <= len(expected) and self._plain_lists and not self._mismatch(_joined(wanted), _joined(got)):
            return ""
        number, want, have = mismatch
        where = f"on line {number} of the output, " if max(len(wanted), len(got)) > 1 else ""
        have = "nothing" if have is None or got == [""] else repr(have)
        return where + contrast("no more" if want is None else repr(want), have)

    def rules(self) -> tuple[object, ...]:
        """Return all that `difference` depends on besides its arguments."""
        return self.tolerance, self._plain_lists, sorted(self._float_columns)

    @cached_property
    def _float_columns(self) -> set[int]:
        """Where in a line floats are expected. Judges print a whole value there as `1`, and answers as `1.000`."""
        lines = (line for output in self.outputs if "." in output for line in _lines(output))
        return {place for line in lines for place, token in enumerate(TOKEN.split(line)) if _is_float(token)}

    @cached_property
    def _plain_lists(self) -> bool:
        """Whether numbers may stand in a row or in a column, as in contests. In a table or a picture they may not."""
        return not self.strict_lines and all(
            sum(" " in line for line in lines) <= 1 and not any(line[:1].isspace() for line in lines)
            for lines in map(_lines, self.outputs)
        )

    def _mismatch(self, wanted: list[str], got: list[str]) -> tuple[int, str | None, str | None] | None:
        for number, (want, have) in enumerate(zip_longest(wanted, got), start=1):
            if want is None or have is None or not (want == have or self._close(want, have)):
                return number, want, have
        return None

    def _close(self, expected: str, printed: str) -> bool:
        wanted = TOKEN.split(expected)
        got = TOKEN.split(printed, maxsplit=len(wanted))
        return len(wanted) == len(got) and all(
            want == have or self._same_float(want, have, place)
            for place, (want, have) in enumerate(zip(wanted, got, strict=True))
        )

    def _same_float(self, want: str, have: str, place: int) -> bool:
        if not (NUMBER.fullmatch(want) and NUMBER.fullmatch(have)) or math.isinf(value := float(want)):
            return False
        # The margin lets two roundings of one value, such as 0.000001 and 0.000002, agree.
        margin = self.tolerance * (1 + 1e-6)
        if _is_float(want):
            return math.isclose(value, float(have), rel_tol=margin, abs_tol=margin)
        whole_float = _is_float(have) and place in self._float_columns and abs(value) < 2**53
        return whole_float and abs(value - float(have)) <= min(0.1, margin * max(1, abs(value)))


def _lines(output: str, most: int = -1) -> list[str]:
    """Return the lines without trailing blanks, and without the empty lines at the end."""
    return [line.rstrip() for line in output.rstrip().split("\n", most)]


def _joined(lines: list[str]) -> list[str]:
    """Put each run of lines that hold only numbers on one line."""
    runs = groupby(lines, key=lambda line: bool(line) and not line.strip("0123456789.+- "))
    return [line for numeric, run in runs for line in ([" ".join(run)] if numeric else run)]


def _is_float(token: str) -> bool:
    return bool(FRACTIONAL.search(token) and NUMBER.fullmatch(token))
