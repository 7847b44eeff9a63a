"""Runs one block of statements against the answer."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from .trial import Trial


class Globals(dict[str, Any]):
    """The globals of a test, kept apart from the answer's so that neither replaces a name of the other by chance.

    Setup code still reaches the answer: functions, classes and modules that it lacks, constants, and the variables that
    it declares `global`.
    """

    def __init__(self, trial: Trial) -> None:
        self.program, self.builtins, self.shared = trial.names.program, trial.names, trial.spec["shared"]
        super().__init__(
            {name: value for name, value in self.program.items() if _is_code(value) and name not in trial.names},
            __name__="__main__",
            __builtins__=trial.names,
        )

    def __setitem__(self, name: str, value: Any) -> None:
        taken = name in self or name in self.builtins
        if not taken and (name.isupper() or name in self.shared) and not _is_code(value):
            self.program[name] = value
            return
        if not taken and _is_code(value):
            self.program.setdefault(name, value)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        self.pop(name, None)


def _is_code(value: object) -> bool:
    return callable(value) or isinstance(value, ModuleType)


def run(trial: Trial) -> None:
    """Raise unless the block passes."""
    trial.load()
    exec(trial.test, Globals(trial))
