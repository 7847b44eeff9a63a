"""Threads that keep DSPy's context and never hold up the end of the process."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start(work: Callable[[], R]) -> Future[R]:
    """Run `work` on a new thread. Unlike an executor's, it is not joined at exit, so Ctrl-C is not kept waiting."""
    future: Future[R] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


async def off_loop(work: Callable[[], R]) -> R:
    """Await `work` on its own thread. The event loop's executor has too few threads for calls that mostly wait."""
    return await asyncio.wrap_future(start(work))


def map_all(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Apply `work` to the items, `threads` at a time, and return the results in order.

    After an error no item starts. Those under way finish first, as they are paid for, unless the error is Ctrl-C.
    """
    if len(items) == 1:
        return [work(items[0])]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    places = iter(range(len(items)))

    def drain() -> None:
        while not errors and (place := next(places, None)) is not None:
            try:
                results[place] = work(items[place])
            except BaseException as error:
                errors.append(error)

    try:
        for worker in [start(drain) for _ in range(min(threads, len(items)))]:
            worker.result()
    except BaseException as error:
        errors.insert(0, error)
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(items))]
