"""A line of the speed table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One piece of work against its peer, both measured in the same run.

    Attributes:
        ours: Our figure with its unit, such as "190 a second".
        peer: The peer's name and figure.
        result: The ratio in words, such as "3.4x faster".
        met: Whether the target was met, or `None` if the row has none.
    """

    work: str
    ours: str
    peer: str
    result: str
    target: str
    met: bool | None
