"""Lets one answer's many tests use every core."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from aupair_dspy.run.lane import Lane, cores

T = TypeVar("T")
R = TypeVar("R")

ITEMS_FOR_A_HELPER = 4

_helpers = Lane(cores())  # For the whole process, so that many callers do not multiply the threads.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: globals().update(_helpers=Lane(cores())))


def spread(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return the function's results in order, computed by this thread and by any helpers that are free.

    After an error nothing more is started, and that of the earliest item is raised.
    """
    pending = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}

    def work() -> None:
        with suppress(IndexError):
            while not errors:
                place, item = pending.popleft()
                try:
                    results[place] = function(item)
                except Exception as error:
                    errors[place] = error

    try:
        threads = [thread for _ in range(min(len(items) // ITEMS_FOR_A_HELPER, cores())) if (thread := _recruit(work))]
        work()
        for thread in threads:
            thread.join()
    finally:
        pending.clear()  # After Ctrl-C, helpers stop too.
    if errors:
        raise errors[min(errors)]
    return [results[place] for place in range(len(items))]


def _recruit(work: Callable[[], None]) -> threading.Thread | None:
    def help_out() -> None:
        try:
            work()
        finally:
            _helpers.leave()

    if not _helpers.enter(wait=False):
        return None
    thread = threading.Thread(target=help_out, name="aupair-tests", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # The caller can do the work alone.
        _helpers.leave()
        return None
    return thread
