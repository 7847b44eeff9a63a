"""Which fields are wanted, and which column of a source holds each."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aupair_dspy.errors import DataError

Row = tuple[str, Any]
"""Where a row is, in words for a message, and its values by column name (unless the source is broken)."""

_PROBLEMS_SHOWN = 20


def plain(name: str) -> str:
    """Return a column name without what people vary: `Public Tests ` becomes `public_tests`."""
    visible = re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", name))
    return re.sub(r"[\s_-]+", "_", visible.strip()).casefold()


def quoted(names: Iterable[object]) -> str:
    """Return names as a short list for a message."""
    text = ", ".join(map(repr, names))
    return text if len(text) <= 300 else text[:300] + "..."


def refuse(problems: Sequence[str]) -> None:
    """Raise one `DataError` for all the problems, if there are any, so that one edit can mend the file."""
    if len(problems) == 1:
        raise DataError(problems[0])
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_SHOWN} more."] if len(problems) > _PROBLEMS_SHOWN else []
        raise DataError("\n  ".join([f"{len(problems)} rows cannot be read:", *problems[:_PROBLEMS_SHOWN], *more]))


@dataclass(frozen=True)
class Fields:
    """The fields to read from a source.

    Attributes:
        required: Fields whose column must be there.
        optional: Fields that are left out where their column is absent or their value is blank.
        columns: The column's name for each field that is called something else in the source.
        others: Also read all other named columns, each as a field under its plain name.
    """

    required: Sequence[str]
    optional: Sequence[str] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    others: bool = False

    def missing(self, names: Iterable[str]) -> list[str]:
        """Return the required columns that are not among `names`."""
        found = {plain(name) for name in names}
        wanted = (self.columns.get(name, name) for name in self.required)
        return [column for column in wanted if plain(column) not in found]

    def explain(self, names: Sequence[str]) -> str:
        """Return the cause and the remedy for `names` that lack a required column."""
        missing = self.missing(names)
        name = next(name for name in self.required if self.columns.get(name, name) == missing[0])
        return (
            f"there is no column {quoted(missing)}; found {quoted(names) or 'none'}. "
            f"Add it, or say which column holds it with columns={{{name!r}: '<column>'}}."
        )

    def match(self, names: Sequence[str]) -> dict[str, str]:
        """Return the column for each field that has one. An exact name beats one that differs in case or spacing.

        Raises:
            DataError: A required column is absent, or two columns fit one field.
        """
        if self.missing(names):
            raise DataError(self.explain(names))
        wanted = {name: self.columns.get(name, name) for name in (*self.required, *self.optional)}
        if self.others:
            taken = {"", *map(plain, wanted), *map(plain, wanted.values())}
            wanted |= {plain(name): plain(name) for name in names if plain(name) not in taken}
        found = {}
        for name, column in wanted.items():
            alike = [other for other in names if plain(other) == plain(column)]
            fits = [other for other in alike if other == column] or alike
            if len(fits) > 1:
                raise DataError(f"the columns {quoted(fits)} could each be {name!r}. Rename or remove all but one.")
            if fits:
                found[name] = fits[0]
        return found
