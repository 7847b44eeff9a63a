"""A fair limit on how many threads do something at once."""

import os
import threading
from collections import deque


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *error: object) -> None:
        self.leave()
