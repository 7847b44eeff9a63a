"""The fork server: a clean interpreter that starts one job at a time, watches it and ends it.

It never reads a job's files or streams, so no job finds traces of an earlier one in the memory that it inherits.
"""

from __future__ import annotations

import gc
import importlib
import json
import marshal
import math
import os
import resource
import select
import signal
import site
import socket
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from . import macos
from .interface import Exceeded, Limits
from .scratch import RUNNING, STREAMS, remove
from .usage import MB, TICK, Meter

CONFINED, STARTED = b"C", b"S"


class Child(NamedTuple):
    """A fork of the server, and the socket between the two. In the fork itself `pid` is 0."""

    pid: int
    channel: socket.socket


class Server:
    """Serves the process at the other end of `control`, for as long as that lives."""

    def __init__(self, control: socket.socket, settings: dict[str, Any]) -> None:
        self.control, self.parent, self.root = control, settings["parent"], Path(settings["root"])
        self.streams = [str(self.root / "io" / name) for name in STREAMS]
        self.running = self.root / RUNNING
        self.linux, self.wrapper = None, []
        own_path = sys.path[:]
        sys.path += settings["bindings"]
        if settings["isolate"] and sys.platform == "linux":
            from . import semaphores
            from .linux import Confinement
            from .supervisor import Supervisor

            semaphores.install()
            self.linux, self.supervise = Confinement(self.root, settings["readable"]), Supervisor
        elif settings["isolate"]:
            self.wrapper = macos.wrapper(self.root, settings["readable"])
        sys.path[:] = own_path + settings["packages"]
        for name in settings["preload"]:
            importlib.import_module(name)
        for add_builtins in (site.setquit, site.setcopyright, site.sethelper):
            add_builtins()
        self.woken, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker, warn_on_full_buffer=False)
        os.chdir(self.root / "work")
        gc.freeze()  # A collection in a job would otherwise copy every inherited page.

    def serve(self) -> tuple[list[str], CodeType | None]:
        """Answer requests. This returns only in a job's confined process, with the command that it is to run.

        Raises:
            EOFError: The parent is done or dead.
        """
        current = self._fork()
        if not current.pid:
            return self._await_job(current.channel)
        while True:
            request = self._request()
            limits = Limits(**request["limits"])
            with suppress(ConnectionError):  # A fork that failed has left its reason.
                current.channel.sendall(self._order(request["command"], limits))
                current.channel.shutdown(socket.SHUT_WR)
            following = self._fork()  # It confines itself while this job runs.
            if not following.pid:
                current.channel.close()
                return self._await_job(following.channel)
            with current.channel:
                status, exceeded = self._watch(current, limits)
            self.control.sendall(json.dumps({"status": status, "exceeded": exceeded}).encode() + b"\n")
            current = following

    def _fork(self) -> Child:
        ours, theirs = socket.socketpair()
        pid = os.fork()
        (theirs if pid else ours).close()
        return Child(pid, ours if pid else theirs)

    def _order(self, command: list[str], limits: Limits) -> bytes:
        code = _compiled(command[2]) if command[:2] == ["python", "-c"] and not self.wrapper else None
        argv = [*self.wrapper, sys.executable if command[0] == "python" else command[0], *command[1:]]
        return marshal.dumps((["-c", *command[3:]] if code else argv, code, _resource_limits(limits)))

    def _request(self) -> Any:
        line = b""
        while not line.endswith(b"\n"):
            # A fork of the parent could hold the socket open after the parent's death.
            while not select.select([self.control], [], [], 1)[0]:
                if os.getppid() != self.parent:
                    raise EOFError
            if not (chunk := self.control.recv(1 << 16)):
                raise EOFError
            line += chunk
        return json.loads(line)

    def _await_job(self, channel: socket.socket) -> tuple[list[str], CodeType | None]:
        """Confine this fork, wait for its one job, and tell the server how far that got."""
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self.control.close()
            if self.linux:
                socket.send_fds(channel, [CONFINED], [self.linux.enter()])
            else:
                channel.sendall(CONFINED)
            argv, code, caps = marshal.loads(b"".join(iter(lambda: channel.recv(1 << 16), b"")))
            for number, path in enumerate(self.streams):
                os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
            for kind, cap in caps:
                resource.setrlimit(kind, (cap, cap))
            channel.sendall(STARTED)
            channel.close()
            os.closerange(3, 256)
        except BaseException as error:
            try:
                channel.sendall(f" {error!r}".encode())
            finally:
                os._exit(1)
        return argv, code

    def _watch(self, child: Child, limits: Limits) -> tuple[int, Exceeded | None]:
        pid, supervisor = child.pid, None
        try:
            self.running.symlink_to(str(pid))
            word, descriptors, _, _ = socket.recv_fds(child.channel, 1, 1)
            if word != CONFINED or (word := child.channel.recv(4096)) != STARTED:
                raise OSError(f"a job could not be started: {(word + child.channel.recv(4096)).decode().strip()}")
            meter = Meter(pid, self.root, limits, forked=not self.linux)
            supervisor = self.supervise(descriptors[0], meter) if self.linux else None
            events = select.poll()
            for source in (self.control.fileno(), self.woken, *descriptors):
                events.register(source, select.POLLIN)
            while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
                if exceeded := meter.exceeded():
                    return -signal.SIGKILL, exceeded
                for descriptor, event in events.poll(TICK * 1000):
                    if descriptor == self.woken:
                        os.read(self.woken, 4096)
                    elif descriptor == self.control.fileno():
                        raise EOFError
                    elif supervisor and event & select.POLLIN:
                        supervisor.answer()
                    else:
                        events.unregister(descriptor)
                if os.getppid() != self.parent:
                    raise EOFError
            return os.waitstatus_to_exitcode(ended[1]), "output" if meter.flooded() else None
        finally:
            _end_group(pid)
            self.running.unlink(missing_ok=True)
            if supervisor:
                supervisor.listener.close()


def _end_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies.
        os.killpg(leader, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)


def _resource_limits(limits: Limits) -> list[tuple[int, int]]:
    caps = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: limits.file_mb * MB,
        resource.RLIMIT_NOFILE: 256,
        resource.RLIMIT_CPU: math.ceil(limits.seconds) + 5,  # In case the server is not there to end the job.
    }
    if sys.platform == "linux":  # macOS does not enforce it; there the meter alone caps memory.
        caps[resource.RLIMIT_AS] = limits.memory_mb * MB
    for kind, cap in caps.items():
        hard = resource.getrlimit(kind)[1]
        caps[kind] = cap if hard == resource.RLIM_INFINITY else min(cap, hard)
    return list(caps.items())


@lru_cache(maxsize=8)
def _compiled(source: str) -> CodeType | None:
    try:
        return compile(source, "<string>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None  # A new interpreter reports it in the usual way.


def main(settings: dict[str, Any]) -> None:
    """Serve until the parent goes. In a job's process, run the command and leave as `python -c` would."""
    pid, control = os.getpid(), socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        argv, code = Server(control, settings).serve()
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except Exception as error:
        control.sendall(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode() + b"\n")
    finally:
        if os.getpid() == pid:
            remove(Path(settings["root"]))
            os.closerange(3, 256)  # The waiting fork leaves when its socket closes.
            with suppress(ChildProcessError):
                os.wait()
            os._exit(0)
    if code is None:
        os.execvp(argv[0], argv)
    sys.argv = argv
    sys.path.insert(0, "")
    sys.modules["__main__"] = ModuleType("__main__")
    exec(code, vars(sys.modules["__main__"]))
