"""The parent's side of one fork server."""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

from aupair_dspy.errors import DataError

from .interface import Job, Result
from .scratch import RUNNING, remove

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


class Worker:
    """A server and its folders. It runs one job at a time, and is of no further use once a method has raised."""

    def __init__(self, *, isolate: bool, preload: tuple[str, ...], readable: tuple[str, ...]) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="aupair-")).resolve()
        self.work, self.io = self.root / "work", self.root / "io"
        try:
            self.work.mkdir()
            self.io.mkdir()
            self.control, theirs = socket.socketpair()
            with theirs:
                self.process = subprocess.Popen(
                    # -S, because .pth files run code and put editable projects on the path.
                    [sys.executable, "-S", "-P", "-c", BOOT, json.dumps(self._settings(isolate, preload, readable))],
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

    def run(self, job: Job) -> Result:
        """Run a job, and raise `OSError` if that could not be done."""
        for name, content in job.files.items():
            if name.startswith("/") or ".." in name.split("/"):
                raise DataError(f"The file {name!r} would lie outside the scratch folder. Give a relative path.")
            if "/" in name:
                (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_bytes(content)
        with (
            (self.io / "stdout").open("x+b", buffering=0) as stdout,
            (self.io / "stderr").open("x+b", buffering=0) as stderr,
        ):
            (self.io / "stdin").write_bytes(job.stdin)
            with suppress(BrokenPipeError):  # A server that could not start has left its reason.
                self.control.sendall(json.dumps({"command": job.command, "limits": vars(job.limits)}).encode() + b"\n")
            reply = json.loads(self.control.recv(1 << 16) or '{"error": "its server died"}')
            if "error" in reply:
                raise OSError(reply["error"])
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - STDERR_TAIL))
            result = Result(reply["status"], stdout.read(), stderr.read(), reply["exceeded"])
        for path in (*self.io.iterdir(), *self.work.iterdir()):
            remove(path)
        if any(self.work.iterdir()):
            raise OSError(f"{self.work} could not be emptied")
        return result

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
        with suppress(OSError):
            os.killpg(int((self.root / RUNNING).readlink().name), signal.SIGKILL)
        remove(self.root)

    def disown(self) -> None:
        """In a fork of the parent, let go of the server without disturbing it."""
        self.control.close()
        self.process.returncode = 0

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
            # Each malloc arena and each BLAS thread reserves address space, which is capped.
            "MALLOC_ARENA_MAX": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }

    def _settings(self, isolate: bool, preload: tuple[str, ...], readable: tuple[str, ...]) -> dict[str, object]:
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
            "isolate": isolate,
            "preload": preload,
            "packages": packages,
            "bindings": [str(Path(spec.origin).parents[1]) for spec in bindings if spec and spec.origin],
            "readable": [*packages, *map(str, interpreter), *readable],
        }
