"""Reads examples and problems with the columns that a program and a domain's profile call for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dspy
from dspy.adapters.utils import parse_value

from aupair_dspy.attempt import Program
from aupair_dspy.data import Source, load_examples
from aupair_dspy.data.fields import refuse
from aupair_dspy.errors import DataError, SetupError
from aupair_dspy.moves import shorten
from aupair_dspy.plain import as_text
from aupair_dspy.profile import Profile


class Reader:
    """Text stays text, except in a field to which the program gives another type: "4" would never equal its 4.

    Attributes:
        inputs: The input fields. The first is the problem itself.
        remembered: Whether the column names are those of an earlier file, so that this one need not use them.
    """

    def __init__(
        self, module: dspy.Module, profile: Profile, more_inputs: Sequence[str], columns: Mapping[str, str]
    ) -> None:
        program = Program(module)
        fields = {name: f for found in program.predictors.values() for name, f in found.signature.fields.items()}
        self._types = {name: field.annotation for name, field in fields.items()}
        self._profile, self._columns, self._outputs = profile, columns, program.outputs
        self.remembered = False
        # A column that happens to be named like an input that the domain prepares must not replace that input.
        prepared = (profile.signature or "").partition("->")[0].replace(",", " ").split() if profile.inputs else []
        taken = dict.fromkeys([*program.required, *more_inputs, *sorted(program.taken or ())])
        own = [name for name in taken if name not in prepared or name in more_inputs]
        self.inputs = list(dict.fromkeys([*profile.inputs, *own]))
        if not self.inputs:
            raise SetupError("The program does not say which inputs it takes. Name each with --input-column.")
        needed = [name for name in profile.inputs or self.inputs[:1] if name not in profile.optional]
        self._needed = [*needed, *more_inputs]
        self.inputs += [] if "guess" in self.inputs else ["guess"]

    def examples(self, source: Source, *, split: str | None = None, encoding: str = "utf-8") -> list[dspy.Example]:
        """Return labelled examples, as `load_examples` does."""
        profile = self._profile
        labels = self._outputs if profile.labels is None else []
        optional = [*profile.optional, *(name for name in labels if name not in self.inputs)]
        return self._load(source, profile.labels, optional, split=split, encoding=encoding)

    def problems(self, source: Source, *, split: str | None = None, encoding: str = "utf-8") -> list[dspy.Example]:
        """Return problems to answer. Their other columns, such as an id, are kept but are not inputs."""
        found = self._load(source, None, None, split=split, encoding=encoding)
        refuse([f"Problem {number}: {fault}" for number, row in enumerate(found, 1) for fault in self._blanks(row)])
        return found

    def problem(self, text: str | None, inputs: Mapping[str, Any]) -> dspy.Example:
        """Return one problem, from the text of its first input and the other inputs by name."""
        row = dict(inputs) if text is None else {self.inputs[0]: text, **inputs}
        if strays := [name for name in row if name not in self.inputs]:
            raise DataError(f"There is no input {strays[0]!r}. The inputs are: {', '.join(self.inputs)}.")
        if blanks := self._blanks(row):
            raise DataError(blanks[0])
        return self.problems([row])[0]

    def shown(self, problem: dspy.Example) -> dict[str, Any]:
        """Return a problem's columns without passwords."""
        return self._profile.with_places(dict(problem), self._profile.hide)

    def _blanks(self, row: Mapping[str, Any] | dspy.Example) -> list[str]:
        blank = [name for name in self._needed if row.get(name) is None or not as_text(row[name]).strip()]
        return [f"The input {name!r} is missing or empty. Give it." for name in blank]

    def _load(
        self, source: Source, labels: Sequence[str] | None, optional_labels: Sequence[str] | None, **how: Any
    ) -> list[dspy.Example]:
        """Load examples, or with `optional_labels=None` problems, of which only the inputs are interpreted."""

        def wanted(name: str) -> bool:
            return optional_labels is not None or name in self.inputs

        how |= {
            "inputs": self.inputs,
            "labels": labels,
            "optional": [*(name for name in self.inputs if name not in self._needed), *(optional_labels or ())],
            "lists": list(filter(wanted, self._profile.lists)),
        }
        try:
            found = load_examples(source, columns={k: v for k, v in self._columns.items() if wanted(k)}, **how)
        except DataError:
            # A saved run remembers what its own file called the columns, and a later file may use the plain names.
            found = []
            if self._columns and self.remembered:
                with contextlib.suppress(DataError):
                    found = load_examples(source, **how)
            if not found:
                raise
        faults = [line for number, row in enumerate(found, 1) for line in self._settle(row, number, wanted)]
        refuse(faults)
        return found

    def _settle(self, example: dspy.Example, number: int, wanted: Callable[[str], bool]) -> list[str]:
        """Give an example's values their types and its paths their root, and return what is wrong with them."""
        faults = []
        for name, value in self._profile.with_places(dict(example.inputs()), self._profile.locate).items():
            example[name] = value
        for name, value in example.items():
            kind = self._types.get(name, str)
            if kind is not str and wanted(name) and name in [*self.inputs, *self._outputs]:
                try:
                    example[name] = parse_value(value, kind)
                except ValueError:
                    shown = shorten(as_text(value))
                    faults.append(f"Example {number}: {name!r} is {shown!r}, which is no {kind}. Correct it.")
        return faults
