"""Shares the machine among jobs, so that slow ones do not hold up quick ones."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque

PATIENCE = 0.5  # Seconds after which a job counts as slow.


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Lane:
    """Places that are given out in the order of asking. With a semaphore, whoever leaves could go straight back in."""

    def __init__(self, places: int) -> None:
        self.free = places
        self.waiting: deque[threading.Lock] = deque()
        self.lock = threading.Lock()

    def enter(self, *, wait: bool = True) -> bool:
        """Take a place, and tell whether that was done."""
        with self.lock:
            if self.free:
                self.free -= 1
                return True
            if not wait:
                return False
            turn = threading.Lock()
            turn.acquire()
            self.waiting.append(turn)
        try:
            return turn.acquire()
        except BaseException:
            with self.lock:
                if turn in self.waiting:
                    self.waiting.remove(turn)
                    raise
            self.leave()
            raise

    def leave(self) -> None:
        """Hand the place to whoever has waited longest."""
        with self.lock:
            if self.waiting:
                self.waiting.popleft().release()
            else:
                self.free += 1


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
