"""Lets `multiprocessing` work without `/dev/shm`, which holds other programs' memory and so stays out of reach.

This also runs in a project's own interpreter, so it keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import mmap
import multiprocessing.context
import multiprocessing.heap
import os
from typing import Any

SEMAPHORE_BYTES = 128
CORES = 8  # A pool starts a process for each core, which on a large machine would pass the cap on processes.

_NamedSemLock: Any = _multiprocessing.SemLock
_kept: list[object] = []  # Freeing one would call sem_close, which is only for named semaphores.


class SemLock:
    """Makes the real thing around an unnamed semaphore, in memory that only this process and its forks share."""

    SEM_VALUE_MAX = _NamedSemLock.SEM_VALUE_MAX

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        memory = ctypes.c_char.from_buffer(mmap.mmap(-1, SEMAPHORE_BYTES))
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.sem_init(ctypes.byref(memory), 1, value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        lock = _NamedSemLock._rebuild(ctypes.addressof(memory), kind, maxvalue, None)
        _kept.append((lock, memory))
        return lock


def install() -> None:
    """Use unnamed semaphores, and start every process by forking, as only a fork inherits them."""
    vars(_multiprocessing)["SemLock"] = SemLock
    multiprocessing.heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    context = vars(multiprocessing.context)
    fork = context["_default_context"]._default_context = context["_concrete_contexts"]["fork"]
    context["_concrete_contexts"].update(spawn=fork, forkserver=fork)
    for name in ("cpu_count", "process_cpu_count"):
        if name in vars(os) and (vars(os)[name]() or 1) > CORES:
            vars(os)[name] = lambda: CORES
