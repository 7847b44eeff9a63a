"""Remembers slow results."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the last `size` results. Unlike with `lru_cache`, threads that want the same one wait for the first."""

    def __init__(self, size: int) -> None:
        self._slot = lru_cache(size)(lambda key: (threading.Lock(), list[T]()))
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
        """Return the result for `key`, from `make(*arguments)` if there is none yet. An error is not kept."""
        with self._lock:
            lock, found = self._slot(key)
        with lock:
            if not found:
                found.append(make(*arguments))
            return found[0]
