"""Text and numbers as a reader sees them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from aupair_dspy.attempt.prompt import answer_text

LONGEST = 2400
"""Characters shown of one answer, problem or piece of feedback."""

# Controls, marks that reorder or hide text, and halves of characters, which UTF-8 cannot hold.
_UNSEEN = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out the characters that would not show as themselves, as Python does."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def clip(text: str, width: int = LONGEST) -> str:
    """Keep the start and the end of a long text, and say how much lies between."""
    if len(text) <= width + 40:
        return text
    return f"{text[: width // 2]} [… {len(text) - width:,} characters left out …] {text[-width // 2 :]}"


def worded(answer: Mapping[str, Any]) -> str:
    """Return an answer as clipped text."""
    return clip(answer_text(answer))


def dollars(amount: float | None) -> str:
    """Word a price to the cent, or to two digits if it is smaller than that would show."""
    if amount is None:
        return "unknown"
    if amount <= 0:
        return "$0"
    return f"${amount:,.{max(2, 1 - math.floor(math.log10(amount)))}f}"


def counted(count: int, noun: str) -> str:
    """Word a number of things."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
