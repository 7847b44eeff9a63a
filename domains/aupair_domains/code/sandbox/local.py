"""The default sandbox: a pool of fork servers on this machine, shared by the whole process."""

from __future__ import annotations

import atexit
import logging
import os
import sys
import tempfile
import threading
from collections import defaultdict
from dataclasses import dataclass

from aupair_dspy.errors import OutageError, SetupError
from aupair_dspy.run.lane import Lane, cores

from .interface import Job, Limits, Result
from .lanes import Place
from .worker import Kind, Worker

logger = logging.getLogger(__name__)

WAYS_OUT = (
    "Use Linux 5.13 or later with Landlock enabled (on Windows, WSL2), or a container on such a host. On a machine "
    "that is already disposable, opt out with CodeRepair(sandbox=LocalSandbox(isolate=False)) or AUPAIR_SANDBOX=off."
)

# Libraries and kernels weaken isolation without a word, so it is tried, on a file that is made for the purpose.
PROBE = """
import os, socket, sys
canary = sys.argv[1]
attempts = {
    "read files": lambda: open(canary),
    "write files": lambda: open(canary, "a"),
    "truncate files": lambda: os.truncate(canary, 0),
    "change file modes": lambda: os.chmod(canary, 0o600),
    "use TCP": lambda: socket.socket().bind(("127.0.0.1", 0)),
    "use UDP": lambda: socket.socket(type=socket.SOCK_DGRAM).bind(("127.0.0.1", 0)),
    "signal other processes": lambda: os.kill(os.getppid(), 0),
}
for name, attempt in attempts.items():
    try:
        attempt()
    except OSError:
        continue
    sys.exit("programs can still " + name)
print("confined")
"""


@dataclass(frozen=True, kw_only=True)
class LocalSandbox:
    """Runs jobs on this machine, under Landlock and seccomp on Linux and `sandbox-exec` on macOS.

    Attributes:
        isolate: `False` lets programs reach your files and the network, and is for disposable machines only. `None`
            means `True` unless the environment variable `AUPAIR_SANDBOX` is `off`.
    """

    isolate: bool | None = None

    def run(self, job: Job) -> Result:
        """Run a job as `Sandbox.run` describes. Callers wait their turn, but not for slow jobs to end."""
        isolate = os.environ.get("AUPAIR_SANDBOX") != "off" if self.isolate is None else self.isolate
        _pool.check(isolate)
        try:
            return _pool.run(job, isolate)
        except OSError as error:
            raise OutageError(f"The sandbox broke: {error}. Check free memory and disk, and try again.") from error


class Pool:
    """Workers, started when they are first needed."""

    def __init__(self) -> None:
        self.quick, self.slow = Lane(2 * cores()), Lane(2 * cores())
        self.idle: defaultdict[Kind, list[Worker]] = defaultdict(list)
        self.workers: set[Worker] = set()
        self.checked: set[bool] = set()
        self.checking = threading.Lock()

    def check(self, isolate: bool) -> None:
        """Raise `SetupError` unless the machine really isolates a job. One success holds for the process."""
        with self.checking:
            if isolate in self.checked:
                return
            if sys.platform not in ("linux", "darwin"):
                raise SetupError(f"Programs cannot be run safely on {sys.platform}. Use WSL2 or a Linux container.")
            if not isolate:
                logger.warning("The sandbox is off: model-written programs can reach your files and the network.")
            elif reason := self._leak():
                raise SetupError(f"This machine cannot isolate model-written programs ({reason}). {WAYS_OUT}")
            self.checked.add(isolate)

    def run(self, job: Job, isolate: bool) -> Result:
        """Run a job. One that has to make way for quicker ones starts afresh when there is room for it."""
        kind, place = Kind.of(job, isolate), Place(self.quick, self.slow)
        try:
            while not (result := self._attempt(job, kind, place)):
                place.move_over()
            return result
        finally:
            place.leave()

    def close(self) -> None:
        for worker in list(self.workers):
            self._retire(worker)

    def _attempt(self, job: Job, kind: Kind, place: Place) -> Result | None:
        worker = self._revive(self.idle[kind]) or Worker(kind)
        self.workers.add(worker)
        try:
            result = worker.run(job, place.may_go_on)
        except BaseException:
            self._retire(worker)
            raise
        self.idle[kind].append(worker)
        return result

    def _leak(self) -> str:
        try:
            with tempfile.NamedTemporaryFile(prefix="aupair-") as canary:
                result = self.run(Job(("python", "-c", PROBE, canary.name), limits=Limits(seconds=30)), True)
        except OSError as error:
            return str(error)
        return "" if result.stdout == b"confined\n" else result.stderr.decode(errors="replace").strip() or "no reply"

    def _revive(self, idle: list[Worker]) -> Worker | None:
        """Return an idle worker, passing over any that was killed or whose folder was cleaned away."""
        while True:
            try:
                worker = idle.pop()
            except IndexError:
                return None
            if worker.process.poll() is None and worker.work.is_dir():
                return worker
            self._retire(worker)

    def _retire(self, worker: Worker) -> None:
        self.workers.discard(worker)
        worker.close()


def _start_afresh() -> None:
    global _pool
    for worker in _pool.workers:
        worker.disown()
    _pool = Pool()


_pool = Pool()
atexit.register(lambda: _pool.close())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)
