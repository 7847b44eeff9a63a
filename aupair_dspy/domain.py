"""What a domain is, and the rule that picks the winner among its verdicts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aupair_dspy.plain import as_text, digest, plain

if TYPE_CHECKING:
    import dspy


@dataclass(frozen=True)
class Verdict:
    """A judgement of one answer.

    Attributes:
        score: From 0 to 1, where only a right answer gets 1.
        feedback: What is wrong. Feedback from `verify` is shown to the model; feedback from `score` never is.
        accepted: The answer is good enough to stop at.
        vote: A fingerprint of what the answer does. Equal votes form a group, and `None` joins no group.
    """

    score: float
    feedback: str = ""
    accepted: bool = False
    vote: str | None = None


class Domain:
    """How answers to one kind of problem are judged. Only `score` is required.

    Methods are called from many threads at once, and must leave their arguments unchanged. A wrong answer is a low
    score. When an answer cannot be judged, raise: `OutageError`, `ConnectionError` and `TimeoutError` are retried a few
    times, and anything else stops the run.

    Attributes:
        outputs: The judged output fields; by default all but `reasoning`. Labels of these names are the reference.
        examples: The training set to use when `compile` is given none.
    """

    outputs: tuple[str, ...] = ()
    examples: Sequence[dspy.Example] | None = None

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        """Judge an answer at compile time and in evaluation. It may read the example's labels."""
        raise NotImplementedError(f"{type(self).__name__} needs a method score(example, prediction) -> Verdict.")

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        """Judge an answer from the inputs alone, prepared ones included. This picks the winner at inference.

        A score of 1 that is not accepted means that the problem is decided by vote, so attempts stop once the vote
        cannot be overturned. By default answers vote on the judged fields, whatever their spacing.
        """
        answer = plain(Domain.extract(self, prediction))
        words = {name: " ".join(as_text(value).split()) for name, value in answer.items() if value is not None}
        if not any(words.values()):
            return Verdict(0.0, "The answer is empty.")
        return Verdict(1.0, vote=digest(words))

    def prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return inputs derived from the given ones, such as a rendered schema. They are added to the given ones."""
        return {}

    def extract(self, prediction: dspy.Prediction) -> dict[str, Any]:
        """Return the judged fields without fences or prose. This is what is judged, stored and returned."""
        names = self.outputs or [name for name in prediction.keys() if name != "reasoning"]  # noqa: SIM118
        return {name: prediction.get(name) for name in names}

    def check(self, example: dspy.Example) -> None:
        """Raise `DataError`, with the cause and the remedy, if the example cannot be scored.

        It runs on every example before any model call. The caller names the example, and also makes sure that a
        reference answer scores 1.
        """

    def condense(self, inputs: Mapping[str, Any], answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return shorter values for inputs of a stored example, given the answers that are stored with it."""
        return {}


UNANSWERED = Verdict(-math.inf)
"""How an attempt that gave no answer stands in the winner rule: behind every answer."""


def winner(verdicts: Sequence[Verdict]) -> int:
    """Return the place of the winning attempt.

    That is the earliest accepted one. Failing that, it has the highest score, then the largest group of equal votes,
    then the earliest place.
    """
    for place, verdict in enumerate(verdicts):
        if verdict.accepted:
            return place
    ranks = list(zip((verdict.score for verdict in verdicts), group_sizes(verdicts), strict=True))
    return ranks.index(max(ranks))


def group_sizes(verdicts: Sequence[Verdict]) -> list[int]:
    """Return for each attempt how many voted as it did, itself included."""
    votes = [verdict.vote for verdict in verdicts]
    return [1 if vote is None else votes.count(vote) for vote in votes]


def settled(verdicts: Sequence[Verdict], remaining: int) -> bool:
    """Whether the winner stays the winner, whatever the `remaining` attempts bring."""
    if not verdicts or remaining <= 0:
        return remaining <= 0
    place = winner(verdicts)
    best = verdicts[place]
    if best.accepted or best.score != 1 or best.vote is None:
        return best.accepted
    rivals = {verdict.vote for verdict in verdicts} - {best.vote, None} | {best.vote + " and another"}
    return all(winner([*verdicts, *[Verdict(1.0, vote=rival)] * remaining]) == place for rival in rivals)
