"""Shares the machine among jobs, so that slow ones do not hold up quick ones."""

from __future__ import annotations

from aupair_dspy.run.lane import Lane

PATIENCE = 0.5  # Seconds after which a job counts as slow.


class Place:
    """One job's place: first in the quick lane, and in the slow one once it has proved slow."""

    def __init__(self, quick: Lane, slow: Lane) -> None:
        self.slow = slow
        quick.enter()
        self.lane: Lane | None = quick

    def may_go_on(self) -> bool:
        """Move a slow job over if there is room. If there is none, it may go on only while it is in nobody's way."""
        if self.lane is not self.slow and self.slow.enter(wait=False):
            self.leave()
            self.lane = self.slow
        return self.lane is self.slow or not (self.lane and self.lane.waiting)

    def move_over(self) -> None:
        """Wait for room in the slow lane."""
        self.leave()
        self.slow.enter()
        self.lane = self.slow

    def leave(self) -> None:
        """Give up the place."""
        lane, self.lane = self.lane, None
        if lane:
            lane.leave()
