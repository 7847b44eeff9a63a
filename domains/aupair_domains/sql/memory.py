"""Work that is done once, and forgotten when newer work needs its room."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class _Entry:
    __slots__ = ("lock", "value", "weight")

    def __init__(self) -> None:
        self.lock, self.value, self.weight = threading.Lock(), None, 0


class Memory:
    """Holds texts and values with a `size`, up to `room` in all. Each counts as at least `least`.

    A general cache with the same guarantees takes as long as a quick query's comparison does.
    """

    def __init__(self, room: int, least: int) -> None:
        self._room, self._least, self._used = room, least, 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """Return the value for a key. Threads that want the same one wait for the first of them to compute it."""
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
            else:
                entry = self._entries[key] = _Entry()
        with entry.lock:
            if entry.value is None:
                try:
                    entry.value = compute()
                finally:
                    self._weigh(key, entry)
            return entry.value

    def _weigh(self, key: Hashable, entry: _Entry) -> None:
        value = entry.value
        weight = max(self._least, len(value) if isinstance(value, str) else getattr(value, "size", 0))
        with self._lock:
            if self._entries.get(key) is entry:
                self._used += weight - entry.weight
                entry.weight = weight
                if weight > self._room:
                    self._used -= self._entries.pop(key).weight
            while self._used > self._room:
                self._used -= self._entries.popitem(last=False)[1].weight
