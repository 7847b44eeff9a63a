"""Runs one block of statements against the answer."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .trial import Names, Trial


class Globals(dict[str, Any]):
    """The globals of a test. They act as the answer's own, except that neither replaces the other's functions."""

    names: Names

    def __setitem__(self, name: str, value: Any) -> None:
        program = self.names.program
        if name in self or name in self.names or _is_code(program.get(name)):
            super().__setitem__(name, value)
        elif _is_code(value):
            super().__setitem__(name, value)
            program.setdefault(name, value)
        else:
            program[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self:
            super().__delitem__(name)
        else:
            del self.names.program[name]


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def run(trial: Trial) -> None:
    """Raise unless the block passes."""
    scope = Globals(__name__="__main__", __builtins__=trial.names)
    scope.names = trial.names
    trial.load()
    exec(trial.test, scope)
