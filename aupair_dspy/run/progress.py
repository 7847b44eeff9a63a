"""Progress on standard error: a bar in a terminal or a notebook, occasional plain lines in a log."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from aupair_dspy.run.account import Account

LINE_EVERY = 30.0
_REDRAW_EVERY = 0.25


class Progress:
    """The state of a run, as shown to the user.

    Attributes:
        facts: Short findings by name, such as the number of pairs.
    """

    def __init__(self, account: Account, expected_calls: float, *, visible: bool) -> None:
        self.phase = "checking"
        self.facts: dict[str, str] = {}
        self._account, self._expected, self._visible = account, expected_calls, visible
        self._started, self._calls_before = time.monotonic(), account.calls
        self._live = visible and (sys.stderr.isatty() or "ipykernel" in sys.modules)

    def begin(self, phase: str) -> None:
        """Enter a phase."""
        self.phase = phase
        if self._visible and not self._live:
            self._write()

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Keep showing progress from a thread, so that a stalled provider is not silence."""
        stop = threading.Event()
        thread = threading.Thread(target=self._draw if self._live else self._log, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _draw(self, stop: threading.Event) -> None:
        with tqdm(total=self._expected, bar_format="{bar:12} {desc}", dynamic_ncols=True) as bar:
            while True:
                stopped = stop.wait(_REDRAW_EVERY)
                bar.n = min(self._account.calls, self._expected)
                bar.set_description_str(self._line(finished=stopped))
                if stopped:
                    return

    def _log(self, stop: threading.Event) -> None:
        while self._visible and not stop.wait(LINE_EVERY):
            self._write()

    def _write(self) -> None:
        print(f"aupair: {self._line()}", file=sys.stderr, flush=True)

    def _line(self, *, finished: bool = False) -> str:
        account = self._account
        parts = [f"{account.calls}{'' if account.max_calls == math.inf else f'/{account.max_calls}'} calls"]
        if account.max_cost is not None:
            parts.append(f"${account.cost:.2f}/${account.max_cost:.2f}")
        elif account.cost:
            parts.append(f"${account.cost:.2f}")
        parts += [f"{name} {value}" for name, value in self.facts.copy().items()]
        if account.failures > 1:
            parts.append(f"{account.failures} requests in a row failed")
        made = account.calls - self._calls_before
        if made > 0 and not finished:
            calls_left = self._expected - account.calls
            if account.max_cost is not None and account.cost:
                calls_left = min(calls_left, (account.max_cost / account.cost - 1) * account.calls)
            seconds = max(0.0, calls_left) * (time.monotonic() - self._started) / made
            parts.append(f"up to {tqdm.format_interval(seconds)} left")
        return f"{self.phase}: {', '.join(parts)}"
