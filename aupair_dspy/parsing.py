"""Makes Python's own parser safe to call from threads."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Let no other parse start during one in this block, even in code that knows nothing of the lock.

    Before 3.11.8, Python counts the depth of syntax trees in one variable for all threads, and raises `SystemError` if
    two parses overlap. Only a garbage collection lets another thread in, so none may run.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()
