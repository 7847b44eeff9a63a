"""Reads the three forms of tests."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aupair_dspy.errors import DataError

from .instrument import Guarded, guard

FORMS = 'a list of asserts, a list of {"input": ..., "output": ...} cases, or pytest source as one string'


@dataclass(frozen=True)
class Case:
    """What a script is given on standard input, and what it must print."""

    input: str
    output: str


@dataclass(frozen=True)
class PytestFile:
    """Pytest source, which holds any number of tests."""

    test: Guarded


Test = Guarded | Case | PytestFile


def read_tests(tests: object, field: str) -> list[Test]:
    """Return the tests in the value of a field; none for `None`, a blank string or an empty list.

    Raises:
        DataError: The value has none of the three forms, or a test does not compile or cannot fail.
    """
    if tests is None or (isinstance(tests, str) and not tests.strip()):
        return []
    if isinstance(tests, str):
        return [PytestFile(_source(tests, f"`{field}`", pytest=True))]
    if hasattr(tests, "tolist"):  # A column that came through pandas.
        tests = tests.tolist()
    if not isinstance(tests, Sequence) or isinstance(tests, bytes):
        raise DataError(f"`{field}` is a {type(tests).__name__}. Give {FORMS}.")
    return [_test(test, f"`{field}[{place}]`") for place, test in enumerate(tests)]


def sources(tests: Sequence[Test]) -> list[Guarded]:
    """Return the Python source among tests."""
    return [test.test if isinstance(test, PytestFile) else test for test in tests if not isinstance(test, Case)]


def _test(test: object, name: str) -> Guarded | Case:
    if isinstance(test, str):
        return _source(test, name, pytest=False)
    if not isinstance(test, Mapping):
        raise DataError(f"{name} is a {type(test).__name__}. Give {FORMS}.")
    for key in ("input", "output"):
        if key not in test:
            raise DataError(f'{name} has the keys {list(test)}. A case needs "input" and "output".')
        if not isinstance(test[key], str):
            raise DataError(f'The "{key}" of {name} is a {type(test[key]).__name__}. Give the text as a string.')
    return Case(test["input"], test["output"])


def _source(source: str, name: str, *, pytest: bool) -> Guarded:
    indented = source.lstrip("\r\n").startswith((" ", "\t"))
    try:
        return guard(textwrap.dedent(source) if indented else source, pytest=pytest)
    except DataError as error:
        raise DataError(f"{name} {error}") from None
