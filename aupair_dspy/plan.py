"""What a portfolio has learnt, and its saved form. See docs/formats.md."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pydantic
from dspy.predict.parameter import Parameter

from aupair_dspy.errors import StorageError
from aupair_dspy.moves import Library, Move, Pair, Solved
from aupair_dspy.plain import plain
from aupair_dspy.summary import Summary

FORMAT = "aupair-portfolio"
VERSION = 1


@dataclass
class Plan(Parameter):
    """The moves and their examples. As a `Parameter`, it is saved with any program that holds the portfolio.

    Attributes:
        predictor: The name of the predictor that is shown the examples.
        outputs: The judged fields.
        solved: Every solved example that mining found.
        few_shot: The pairs that did best together in one call.
        seen: The keys of the problems that the compile saw.
    """

    moves: list[Move] = field(default_factory=list)
    n: int = 8
    predictor: str | None = None
    outputs: tuple[str, ...] = ()
    candidates: list[Pair] = field(default_factory=list)
    solved: list[Solved] = field(default_factory=list)
    few_shot: list[Pair] = field(default_factory=list)
    seen: frozenset[str] = frozenset()
    summary: Summary = field(default_factory=Summary)

    def reset(self) -> None:
        """Keep everything. Other optimizers reset a program to clear its demos, which is no reason to lose pairs."""

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        """Return JSON data in which each example stands once, and is named elsewhere by its id."""
        libraries = {v.id: v for move in self.moves for v in vars(move).values() if isinstance(v, Library)}
        shown = [pair for move in self.moves for pair in move.fixed]
        searched = [example for library in libraries.values() for example in library.examples]
        examples = [*shown, *self.few_shot, *self.candidates, *self.solved, *searched]
        return {
            "format": FORMAT,
            "version": VERSION,
            "n": self.n,
            "predictor": self.predictor,
            "outputs": list(self.outputs),
            "moves": [_dump_move(move) for move in self.moves],
            "summary": plain(self.summary),
            "examples": {example.id: plain(example) for example in examples},
            "few_shot": _ids(self.few_shot),
            "candidates": _ids(self.candidates),
            "solved": _ids(self.solved),
            "libraries": {name: _ids(library.examples) for name, library in libraries.items()},
            "seen": sorted(self.seen),
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Become the plan that `state` holds."""
        vars(self).update(vars(self.from_state(state)))

    @classmethod
    def from_state(cls, state: Any) -> Plan:
        """Read what `dump_state` wrote.

        Raises:
            StorageError: It is no portfolio, is damaged, or has a newer format.
        """
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise StorageError("This is not a saved portfolio. Give a file that Portfolio.save wrote.")
        if state.get("version") != VERSION:
            raise StorageError(
                f"The portfolio has format version {state.get('version')}, and this release reads version {VERSION}. "
                "Upgrade aupair-dspy."
            )
        try:
            return cls._read(state)
        except (KeyError, TypeError, AttributeError, pydantic.ValidationError) as error:
            raise StorageError(f"The saved portfolio is damaged ({error!r}). Restore it, or compile again.") from error

    @classmethod
    def _read(cls, state: Mapping[str, Any]) -> Plan:
        pair, solved = pydantic.TypeAdapter(Pair), pydantic.TypeAdapter(Solved)
        examples: dict[str, Any] = {
            name: (pair if "guess" in saved else solved).validate_python(saved)
            for name, saved in state["examples"].items()
        }
        libraries = {name: Library(tuple(examples[i] for i in ids)) for name, ids in state["libraries"].items()}
        return cls(
            moves=[_load_move(saved, examples, libraries) for saved in state["moves"]],
            n=pydantic.TypeAdapter(pydantic.PositiveInt).validate_python(state["n"]),
            predictor=state["predictor"],
            outputs=tuple(state["outputs"]),
            candidates=[examples[name] for name in state["candidates"]],
            solved=[examples[name] for name in state["solved"]],
            few_shot=[examples[name] for name in state["few_shot"]],
            seen=frozenset(state["seen"]),
            summary=pydantic.TypeAdapter(Summary).validate_python(state["summary"]),
        )


def read_state(path: Path) -> Any:
    """Return the JSON data in a saved portfolio's file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StorageError(f"There is no file {path}. Give the path that Portfolio.save was given.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise StorageError(f"{path} cannot be read as JSON ({error}). Give a file that Portfolio.save wrote.") from None


def _ids(examples: Iterable[Solved]) -> list[str]:
    return [example.id for example in examples]


def _dump_move(move: Move) -> dict[str, Any]:
    saved: dict[str, Any] = {"kind": move.kind}
    for name in (f.name for f in fields(move)):
        value = getattr(move, name)
        saved[name] = _ids(value) if name == "pairs" else value.id if name == "library" else value
    return saved


def _load_move(saved: Mapping[str, Any], examples: Mapping[str, Any], libraries: Mapping[str, Library]) -> Move:
    settings = dict(saved)
    kinds: Sequence[type[Move]] = Move.__subclasses__()
    kind = {known.kind: known for known in kinds}[settings.pop("kind")]
    if "pairs" in settings:
        settings["pairs"] = tuple(examples[name] for name in settings["pairs"])
    if "library" in settings:
        settings["library"] = libraries[settings["library"]]
    return kind(**settings)
