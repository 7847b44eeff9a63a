"""A bounded stock of things that are slow to open: connections and worker processes."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar


class Resource(Protocol):
    """Something to lend."""

    def alive(self) -> bool:
        """Tell whether it can be used again."""

    def close(self) -> None:
        """Release it."""


R = TypeVar("R", bound=Resource)


class Pool(Generic[R]):
    """Lends resources to one thread at a time, with at most `size` open. They close when the pool is collected."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._slots = SimpleQueue[None]()  # Much quicker than a semaphore, which is written in Python.
        for _ in range(self._size):
            self._slots.put(None)
        self._lock = threading.Lock()
        self._lent = 0
        self._idle: list[tuple[Hashable, R]] = []
        weakref.finalize(self, _close, self._idle, self._pid)

    @contextmanager
    def lend(self, key: Hashable, create: Callable[[], R]) -> Iterator[R]:
        """Lend an idle resource with this key or a new one, waiting while all are in use."""
        resource = self.take(key, create)
        try:
            yield resource
        finally:
            self.give_back(key, resource)

    def take(self, key: Hashable, create: Callable[[], R]) -> R:
        """Do as `lend`, until `give_back` is called."""
        if self._pid != os.getpid():  # What a forked process inherits is still its parent's.
            self._reset()
        self._slots.get()
        try:
            resource = self._idle_one(key)
            if resource is not None and not resource.alive():
                resource.close()
                resource = None
            return resource or create()
        except BaseException:
            self.give_back(key, None)
            raise

    def give_back(self, key: Hashable, resource: R | None) -> None:
        """End a loan."""
        with self._lock:
            self._lent -= 1
            if resource is not None:
                self._idle.append((key, resource))
        self._slots.put(None)

    def _idle_one(self, key: Hashable) -> R | None:
        with self._lock:
            self._lent += 1
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == key:
                    return self._idle.pop(place)[1]
            if self._lent + len(self._idle) > self._size:
                self._idle.pop(0)[1].close()
            return None


def _close(idle: list[tuple[Hashable, R]], pid: int) -> None:
    while idle and pid == os.getpid():
        idle.pop()[1].close()
