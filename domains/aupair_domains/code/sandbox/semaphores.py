"""Lets `multiprocessing` work without `/dev/shm`, which holds other programs' memory and so stays out of reach.

This also runs in a project's own interpreter, so it keeps to Python 3.8 and the standard library.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import mmap
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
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
    if "multiprocessing" in sys.modules:
        _only_fork()
    else:  # Loading it now would double the cost of every fork.
        sys.meta_path.insert(0, _OnImport())
    for name in ("cpu_count", "process_cpu_count"):
        if name in vars(os) and (vars(os)[name]() or 1) > CORES:
            vars(os)[name] = lambda: CORES


class _OnImport:
    """Calls `_only_fork` when `multiprocessing` has been imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name) if name == "multiprocessing" else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_adapt(module: object) -> None:
                load(module)
                if "multiprocessing.context" in sys.modules:  # Else it is a program's own file of that name.
                    _only_fork()

            spec.loader.exec_module = load_and_adapt
        return spec  # type: ignore[no-any-return]


def _only_fork() -> None:
    import multiprocessing.context
    import multiprocessing.heap

    multiprocessing.heap.Arena._dir_candidates = []  # type: ignore[attr-defined]
    context = vars(multiprocessing.context)
    fork = context["_default_context"]._default_context = context["_concrete_contexts"]["fork"]
    context["_concrete_contexts"].update(spawn=fork, forkserver=fork)
