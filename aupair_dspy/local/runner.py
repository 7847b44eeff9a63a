"""Hands jobs to the process that runs a model.

The model has a process of its own so that Ctrl-C ends it at once, and so that its work on each token does not compete
with the caller's threads for the interpreter.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Any

from dspy import lm15

from aupair_dspy.local.weights import converted
from aupair_dspy.run.lane import cores

_MOST_CORES = 8  # Beyond this, memory bandwidth is the limit.
# With huge pages, all the room that is set aside for a batch would become resident.
_ENVIRONMENT = {"NUMPY_MADVISE_HUGEPAGE": "0", "ORT_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class Job:
    """One piece of text to write.

    Attributes:
        turns: The chat so far, as (role, text).
        opening: The start of the reply, which the model continues.
        choices: If given, the continuation is exactly one of these.
        stop: The continuation ends before the first of these.
        avoid: Texts that the model is kept from writing.
    """

    turns: tuple[tuple[str, str], ...]
    opening: str = ""
    choices: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    max_tokens: int = 512
    temperature: float = 0.0
    top_k: int = 50
    top_p: float = 1.0


@dataclass(frozen=True)
class Written:
    """What the model wrote for a job, without the opening. `truncated` means that it ran out of tokens."""

    text: str
    truncated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0


class _Runner:
    def __init__(self, model: str) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", converted(model), str(min(cores(), _MOST_CORES))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self.jobs: Any = self.process.stdin
        self.pending: dict[int, Future[Written]] = {}
        self.ids = itertools.count()
        atexit.register(self.process.kill)
        threading.Thread(target=self._listen, name="aupair-local", daemon=True).start()

    def send(self, job: Job) -> Future[Written]:
        key = next(self.ids)
        future = self.pending[key] = Future[Written]()
        future.set_running_or_notify_cancel()  # A caller that gives up cannot then cancel it under the listener.
        with contextlib.suppress(OSError):  # The process has ended, which the listener reports.
            self.jobs.write(json.dumps({"id": key, **asdict(job)}).encode() + b"\n")
            self.jobs.flush()
        return future

    def _listen(self) -> None:
        for line in self.process.stdout or ():
            if line.endswith(b"\n"):
                self._deliver(json.loads(line))
        status = self.process.wait()
        with _lock, contextlib.suppress(OSError), self.process:  # With the lock, no job is sent after this.
            lost = list(self.pending.values())
        for future in lost:
            message = f"The embedded model was interrupted or ran out of memory (exit status {status})."
            future.set_exception(lm15.ProviderError(message))

    def _deliver(self, reply: dict[str, Any]) -> None:
        future = self.pending.pop(reply.pop("id"))
        if "overflow" in reply:
            future.set_exception(
                lm15.ContextLengthError(f"{reply['overflow']} Shorten the inputs or show fewer demos.")
            )
        elif "error" in reply:
            future.set_exception(lm15.ProviderError(f"The embedded model failed: {reply['error']}"))
        else:
            future.set_result(Written(**reply))


_lock = threading.Lock()
_runners: dict[tuple[int, str], _Runner] = {}


def submit(model: str, job: Job) -> Future[Written]:
    """Queue a job. Every LM on a model shares one process, which starts on first use and again if it has ended."""
    key = os.getpid(), model  # A forked child must not share its parent's pipes.
    with _lock:
        if key not in _runners or _runners[key].process.poll() is not None:
            _runners[key] = _Runner(model)
        return _runners[key].send(job)
