"""Threads that keep DSPy's context and never hold up the end of the process."""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_Inbox = queue.SimpleQueue[Callable[[], None]]

_MOST_IDLE, _IDLE_SECONDS = 16, 1.0
_idle: list[_Inbox] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
_A_TURN = 8
_turns: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakValueDictionary()


def start(work: Callable[[], R]) -> Future[R]:
    """Run `work` on a thread of its own. Unlike an executor's, it is not joined at exit, so Ctrl-C is not kept waiting.

    Threads stay for a moment after their work, as starting one takes milliseconds on a busy machine.
    """
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    try:
        _idle.pop().put(run)
    except IndexError:
        inbox = _Inbox()
        inbox.put(run)
        threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
    return future


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            with contextlib.suppress(ValueError):  # It has just been taken, so work is on its way.
                _idle.remove(inbox)
                return
        else:
            if len(_idle) >= _MOST_IDLE:
                return
            _idle.append(inbox)


async def off_loop(work: Callable[[], R]) -> R:
    """Await `work` on its own thread. The event loop's executor has too few threads for calls that mostly wait."""
    return await asyncio.wrap_future(start(work))


async def take_turn() -> None:
    """Let the event loop go round after every few callers. Hundreds that each need a millisecond would stall it."""
    turn = _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_A_TURN))
    async with turn:
        await asyncio.sleep(0)


class Pool:
    """Starts work in the order given, on up to `size` threads that end when there is none. After an error none starts.

    Attributes:
        errors: What the work has raised, the earliest first.
    """

    def __init__(self, size: int) -> None:
        self.errors: list[BaseException] = []
        self._size, self._working = size, 0
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._changed = threading.Condition()

    def submit(self, work: Callable[[T], R], items: Sequence[T]) -> list[Future[R]]:
        """Queue `work` on each of the items, to run in the caller's context."""
        futures = [Future[R]() for _ in items]
        tasks = [functools.partial(contextvars.copy_context().run, work, item) for item in items]
        with self._changed:
            self._waiting.extend(zip(tasks, futures, strict=True))
            more = min(len(items), self._size - self._working)
            self._working += more
        for _ in range(more):
            start(self._drain)
        return futures

    def results(self, futures: Sequence[Future[R]]) -> list[R]:
        """Wait for the results, or raise the pool's first error.

        Work that is under way then finishes first, as it is paid for, unless the error is Ctrl-C.
        """
        try:
            for future in futures:
                future.exception()
        except BaseException as error:
            self.errors.insert(0, error)
            raise
        if self.errors:
            with self._changed:
                self._changed.wait_for(lambda: not self._working)
            raise self.errors[0]
        return [future.result() for future in futures]

    def _drain(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    self._working -= 1
                    self._changed.notify_all()
                    return
                task, future = self._waiting.popleft()
            try:
                future.set_result(None if self.errors else task())
            except BaseException as error:
                self.errors.append(error)
                future.set_result(None)


def map_all(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Apply `work` to the items, `threads` at a time, and return the results in order. Errors are as in `Pool`."""
    if len(items) == 1:
        return [work(items[0])]
    pool = Pool(threads)
    return pool.results(pool.submit(work, items))
