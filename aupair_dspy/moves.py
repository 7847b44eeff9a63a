"""Stored examples, and the moves that show them. A move says what one attempt does; `attempt` runs it."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np

from aupair_dspy.plain import digest


@dataclass(frozen=True, kw_only=True)
class Solved:
    """A problem with a good answer. All values are JSON data.

    Attributes:
        key: Equal for a problem and its duplicates, none of which is ever shown this example.
        text: The problem in words, to find it by.
        inputs: What the predictor was given.
        fix: The good answer, as the predictor's outputs.
    """

    key: str
    text: str
    inputs: Mapping[str, Any]
    fix: Mapping[str, Any]

    @functools.cached_property
    def id(self) -> str:
        """A fingerprint of the content."""
        return digest(self)

    @functools.cached_property
    def solution_id(self) -> str:
        """A fingerprint of what is shown when answering afresh."""
        return digest(self.inputs, self.fix)

    @property
    def title(self) -> str:
        """The problem's first words."""
        return shorten(self.text)


@dataclass(frozen=True, kw_only=True)
class Pair(Solved):
    """A wrong answer and a better one.

    Attributes:
        guess: The wrong answer's judged fields.
        feedback: What the verifier said of the guess.
        scores: The verifier's scores for the guess and for the fix.
        origin: Where the fix came from: "label", "model" or "teacher".
    """

    guess: Mapping[str, Any]
    feedback: str
    scores: tuple[float, float]
    origin: str


@dataclass(frozen=True)
class Library:
    """Solved examples that can be searched by the cosine of TF-IDF vectors of words and word pairs."""

    examples: tuple[Solved, ...] = field(repr=False)

    @functools.cached_property
    def id(self) -> str:
        """A fingerprint of the content."""
        return digest([example.id for example in self.examples])

    @functools.cached_property
    def _index(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        documents = [_terms(example.text) for example in self.examples]
        spread = Counter(term for document in documents for term in document)
        rarity = {term: math.log((1 + len(documents)) / count) for term, count in spread.items()}
        postings: dict[str, list[tuple[int, float]]] = {term: [] for term in spread}
        for place, document in enumerate(documents):
            length = math.hypot(*(rarity[term] for term in document))
            for term in document:
                postings[term].append((place, rarity[term] ** 2 / length))
        return {term: tuple(map(np.array, zip(*found, strict=True))) for term, found in postings.items()}  # type: ignore[misc]

    def nearest(self, text: str, key: str, count: int) -> list[Solved]:
        """Return up to `count` examples, the nearest first, leaving out those of the problem `key`."""
        likeness = np.zeros(len(self.examples))
        for term in _terms(text):
            if term in self._index:
                places, weights = self._index[term]
                likeness[places] += weights
        ranked = (self.examples[place] for place in np.argsort(-likeness, kind="stable"))
        return [example for example, _ in zip((e for e in ranked if e.key != key), range(count), strict=False)]


def _terms(text: str) -> list[str]:
    words = re.findall(r"[^\W_]+", text.casefold())
    return list(dict.fromkeys([*words, *map(" ".join, itertools.pairwise(words))]))


def shorten(text: str, width: int = 60) -> str:
    """Return the text on one line of at most `width` printable characters."""
    line = "".join(filter(str.isprintable, " ".join(text[: 20 * width].split())))
    return line if len(line) <= width else line[: width - 3] + "..."


@dataclass(frozen=True)
class Move:
    """What one attempt does. A subclass with a new `kind` is all that a new kind of move needs.

    Attributes:
        kind: The name under which the move is saved.
        repairs: Whether the attempt is shown the first answer to improve on.
    """

    kind: ClassVar[str]
    repairs: ClassVar[bool] = False

    def examples(self, text: str, key: str) -> Sequence[Solved]:
        """Return the examples to show for the problem with this text and key. If they overflow, the first go first."""
        return [pair for pair in self.fixed if pair.key != key]

    @property
    def fixed(self) -> tuple[Pair, ...]:
        """The pairs that this move shows whatever the problem."""
        return tuple(getattr(self, "pairs", ()))

    @property
    def size(self) -> int:
        """How many examples it shows."""
        return int(getattr(self, "count", len(self.fixed)))

    @functools.cached_property
    def id(self) -> str:
        """A fingerprint of the content."""
        settings = [getattr(self, f.name) for f in fields(self) if f.name != "pairs"]
        return digest(self.kind, [pair.id for pair in self.fixed], [getattr(value, "id", value) for value in settings])

    def _titles(self) -> str:
        return f'"{self.fixed[0].title}"' if len(self.fixed) == 1 else f"a set of {len(self.fixed)}"


@dataclass(frozen=True)
class Resample(Move):
    """Run the program as it is. After the first attempt, each draw is a new one at temperature 1.0."""

    kind = "resample"

    def __str__(self) -> str:
        return "answer with no example"


@dataclass(frozen=True)
class Afresh(Move):
    """Answer anew, with the fixes of these pairs as demonstrations."""

    kind = "afresh"
    pairs: Sequence[Pair]

    def __str__(self) -> str:
        return f"answer after {self._titles()}"


@dataclass(frozen=True)
class Nearest(Move):
    """Answer anew after the `count` solved examples that read most like the problem, passing over the first `skip`."""

    kind = "nearest"
    library: Library
    count: int = 1
    skip: int = 0

    def examples(self, text: str, key: str) -> Sequence[Solved]:
        """Return the examples with the nearest last, next to the problem."""
        return self.library.nearest(text, key, self.skip + self.count)[self.skip :][::-1]

    def __str__(self) -> str:
        ranks = f"{self.skip + 1}" + (f" to {self.skip + self.count}" if self.count > 1 else "")
        return f"answer after the nearest solved examples (no. {ranks})"


@dataclass(frozen=True)
class Repair(Move):
    """Improve the first answer, with these pairs as demonstrations of repair. With none, there is the verdict alone.

    Attributes:
        feedback: Whether the prompt has the verifier's words, or only its scores as in the paper.
    """

    kind = "repair"
    repairs = True
    pairs: Sequence[Pair] = ()
    feedback: bool = True

    def __str__(self) -> str:
        return f"repair after {self._titles()}" if self.pairs else "repair with feedback alone"


_RESAMPLE = Resample().id


def takes(moves: Sequence[Move]) -> list[int]:
    """Number the draws of each move in a list. Take 0 runs as the model is set up; later takes at temperature 1.0."""
    drawn = Counter[str]()
    numbers = []
    for move in moves:
        numbers.append(drawn[move.id])
        drawn[move.id] += 1
        drawn[_RESAMPLE] = max(drawn[_RESAMPLE], 1)
    return numbers
