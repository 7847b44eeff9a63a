"""The parent's side of one fork server."""

from __future__ import annotations

import importlib.util
import json
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from aupair_dspy.errors import DataError

from .interface import Job, Result
from .lanes import PATIENCE
from .scratch import empty, remove
from .usage import MB
from .wire import CANCEL, pack, receive

STREAMS = ("stdin", "stdout", "stderr")
STDERR_TAIL = 1 << 16

# This folder becomes a package of its own, so that the server imports neither DSPy nor anything else of the parent's.
BOOT = """
import json, sys, types
settings = json.loads(sys.argv[1])
sys.modules["_sandbox"] = types.ModuleType("_sandbox")
sys.modules["_sandbox"].__path__ = [settings["code"]]
from _sandbox.server import main
main(settings)
"""


class Kind(NamedTuple):
    """What a server is started for. Jobs of one kind can share it."""

    isolate: bool
    preload: tuple[str, ...]
    readable: tuple[str, ...]
    prelude: str

    @classmethod
    def of(cls, job: Job, isolate: bool) -> Kind:
        """Return the kind of a job. A prelude that its command does not start with is ignored."""
        source = job.command[2] if tuple(job.command[:2]) == ("python", "-c") and len(job.command) > 2 else ""
        fits = job.prelude.endswith("\n") and source.startswith(job.prelude)
        return cls(isolate, job.preload, job.readable, job.prelude if fits else "")


class Worker:
    """A server and its folders. It runs one job at a time, and is of no further use once a method has raised."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.root = Path(tempfile.mkdtemp(prefix="aupair-")).resolve()
        self.work, self.io = self.root / "work", self.root / "io"
        # Files in memory are quicker but have no name, by which the processes of a project's tests find the output.
        self.in_memory = sys.platform == "linux" and bool(kind.prelude)
        self.upcoming = self.running = 0  # Ids of jobs, for ending one whose server was killed.
        try:
            self.work.mkdir()
            self.io.mkdir()
            self.streams = [self._stream(name) for name in STREAMS]
            self.control, theirs = socket.socketpair()
            with theirs:
                self.process = subprocess.Popen(
                    # -S, because .pth files run code and put editable projects on the path.
                    [sys.executable, "-S", "-P", "-c", BOOT, json.dumps(self._settings())],
                    pass_fds=[stream.fileno() for stream in self.streams],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env=self._environment(),
                    start_new_session=True,
                )
        except BaseException:
            remove(self.root)
            raise

    def run(self, job: Job, may_go_on: Callable[[], bool]) -> Result | None:
        """Run a job. A slow one is called off, giving `None`, once `may_go_on` says no.

        Raises:
            OSError: The job could not be run.
        """
        self._lay_out(job)
        command = list(job.command)
        if self.kind.prelude:
            command[2] = command[2].removeprefix(self.kind.prelude)
        self.running = self.upcoming or self._reply()[2]
        self.control.sendall(pack((command, vars(job.limits))))
        events, wanted = select.poll(), True
        events.register(self.control, select.POLLIN)
        while wanted and not events.poll(PATIENCE * 1000):
            if not (wanted := may_go_on()):
                self.control.sendall(pack(CANCEL))
        status, exceeded, self.upcoming = self._reply()
        self.running = 0
        _, stdout, stderr = self.streams
        printed, complained = stdout.seek(0, os.SEEK_END), stderr.seek(0, os.SEEK_END)
        if max(printed, complained) >= job.limits.file_mb * MB:
            exceeded = exceeded or "output"
        stdout.seek(0)
        stderr.seek(max(0, complained - STDERR_TAIL))
        result = Result(status, stdout.read(), stderr.read(), exceeded)
        for stream in self.streams:
            stream.truncate(0)
        empty(self.work)
        return result if wanted else None

    def close(self) -> None:
        """End the server, which first ends its job."""
        with suppress(OSError):
            self.control.shutdown(socket.SHUT_RDWR)
        self.control.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.running:
            with suppress(OSError):
                os.killpg(self.running, signal.SIGKILL)
        for stream in self.streams:
            stream.close()
        remove(self.root)

    def disown(self) -> None:
        """In a fork of the parent, let go of the server without disturbing it."""
        self.control.close()
        for stream in self.streams:
            stream.close()
        self.process.returncode = 0

    def _stream(self, name: str) -> BinaryIO:
        """Return a file that serves every job, and is emptied in between."""
        import fcntl  # Windows lacks it.

        if sys.platform == "linux" and self.in_memory:
            first = os.memfd_create(name)
        else:
            first = os.open(self.io / name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:  # If this process has closed its standard streams, theirs are the first free numbers.
            return os.fdopen(fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 3), "r+b", buffering=0)
        finally:
            os.close(first)

    def _lay_out(self, job: Job) -> None:
        for name, content in job.files.items():
            if name.startswith("/") or ".." in name.split("/"):
                raise DataError(f"The file {name!r} would lie outside the scratch folder. Give a relative path.")
            if "/" in name:
                (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(f"{self.work}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            try:
                _fill(descriptor, content)
            finally:
                os.close(descriptor)
        _fill(self.streams[0].fileno(), job.stdin)

    def _reply(self) -> Any:
        try:
            reply = marshal.loads(receive(self.control.fileno()))
        except EOFError:
            reply = "its server died"
        if isinstance(reply, str):
            raise OSError(reply)
        return reply

    def _environment(self) -> dict[str, str]:
        libraries = str(Path(sys.base_prefix, "lib"))
        # Some interpreters find their own shared library only through this variable.
        needed = libraries in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        return {
            **({"LD_LIBRARY_PATH": libraries} if needed else {}),
            "PATH": os.defpath,
            "HOME": str(self.work),
            "TMPDIR": str(self.work),
            "LANG": "C.UTF-8",
            "TZ": "UTC",
            "PYTHONUTF8": "1",
            "PYTHONHASHSEED": "0",
            "PYTHONNOUSERSITE": "1",
            "LD_BIND_NOW": "1",  # Or every fork would look up the same symbols. The server removes it.
            # Each malloc arena and each BLAS thread reserves address space, which is capped.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }

    def _settings(self) -> dict[str, object]:
        packages = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
        bindings = [importlib.util.find_spec(name) for name in ("landlockpy", "seccompy")]
        # Not the prefixes themselves: one may be a project or a home folder.
        interpreter = [
            sys.executable,
            sysconfig.get_path("stdlib"),
            Path(sys.prefix, "pyvenv.cfg"),
            *(Path(sys.base_prefix, name) for name in ("Python", "Resources") if sys.platform == "darwin"),
            *(Path(sys.base_prefix, name) for name in ("lib", sys.platlibdir)),
        ]
        return {
            "code": str(Path(__file__).parent),
            "root": str(self.root),
            "parent": os.getpid(),
            "isolate": self.kind.isolate,
            "preload": self.kind.preload,
            "prelude": self.kind.prelude,
            "streams": [stream.fileno() for stream in self.streams],
            "stream_paths": [
                f"/proc/self/fd/{stream.fileno()}" if self.in_memory else str(self.io / name)
                for name, stream in zip(STREAMS, self.streams, strict=True)
            ],
            "packages": packages,
            "bindings": [str(Path(spec.origin).parents[1]) for spec in bindings if spec and spec.origin],
            "readable": [*packages, *map(str, interpreter), *self.kind.readable],
        }


def _fill(descriptor: int, content: bytes) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, content[done:], done)
