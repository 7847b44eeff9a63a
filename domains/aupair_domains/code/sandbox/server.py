"""The fork server: a clean interpreter that starts one job at a time, watches it and ends it.

It never reads a job's files or streams, so no job finds traces of an earlier one in the memory that it inherits.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import importlib
import marshal
import math
import os
import resource
import select
import signal
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from . import macos
from .interface import Exceeded, Limits
from .scratch import remove
from .usage import MB, TICK, Meter
from .wire import CANCEL, pack, receive

CONFINED, STARTED = b"C", b"S"
RIGHTS = (socket.SOL_SOCKET, socket.SCM_RIGHTS)
HANDLED = (signal.SIGCHLD.value, signal.SIGTERM.value)
BATCH = 4  # After forking, the server has to copy each page that it touches. A batch pays for that once.
COMMON = ("bisect", "collections", "copy", "functools", "heapq", "itertools", "random", "re", "string", "typing")


class Server:
    """Serves the process at the other end of `control`, for as long as that lives."""

    def __init__(self, control: socket.socket, settings: dict[str, Any]) -> None:
        self.control, self.parent, self.root = control, settings["parent"], Path(settings["root"])
        self.streams, self.paths = settings["streams"], settings["stream_paths"]
        self.linux, self.wrapper = None, []
        self.waiting: list[tuple[int, socket.socket]] = []  # Confined forks, each with the socket that leads to it.
        self._order = lru_cache(maxsize=8)(self._read_request)
        own_path = sys.path[:]
        sys.path += settings["bindings"]
        if settings["isolate"] and sys.platform == "linux":
            with _no_library_search():
                from . import semaphores
                from .linux import Confinement
                from .supervisor import Supervisor

                semaphores.install()
                self.linux, self.supervise = Confinement(self.root, settings["readable"]), Supervisor
        elif settings["isolate"]:
            self.wrapper = macos.wrapper(self.root, settings["readable"])
        sys.path[:] = own_path + settings["packages"]
        for name in (*COMMON, *settings["preload"]):
            importlib.import_module(name)
        for add_builtins in (site.setquit, site.setcopyright, site.sethelper):
            add_builtins()
        self.prelude, self.main = settings["prelude"], ModuleType("__main__")
        exec(compile(self.prelude, "<string>", "exec", dont_inherit=True), vars(self.main))
        self.woken, self.waker = os.pipe()
        os.set_blocking(self.waker, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self.waker, warn_on_full_buffer=False)
        os.chdir(self.root / "work")
        gc.freeze()  # A collection in a job would otherwise copy every inherited page.

    def serve(self) -> tuple[list[str], CodeType | None]:
        """Answer requests. This returns only in a job's confined process, with the command that it is to run.

        Each reply gives the last job's status and broken limit, and the id of the process that will run the next.

        Raises:
            EOFError: The parent is done or dead.
        """
        ending: tuple[int, Exceeded | None] = (0, None)
        if own := self._fork(1):
            return self._await_job(own)
        while True:
            self.control.sendall(pack((*ending, self.waiting[0][0])))
            order, limits = self._request()
            pid, channel = self.waiting[0]
            with suppress(ConnectionError):  # A fork that failed has left its reason.
                channel.sendall(order)
            if len(self.waiting) <= 2 and (own := self._fork(BATCH)):  # They confine themselves while this job runs.
                return self._await_job(own)
            del self.waiting[0]
            try:
                ending = self._watch(pid, channel, limits)
            finally:
                _end_group(pid)
                channel.close()

    def _fork(self, count: int) -> socket.socket | None:
        """Add waiting forks. In each of them, return its socket to the server."""
        for _ in range(count):
            ours, theirs = socket.socketpair()
            if not (pid := os.fork()):
                # An open socket object would in the end close whatever the job has opened under its number.
                for other in (self.control, ours, *[channel for _, channel in self.waiting]):
                    other.detach()
                return theirs
            theirs.close()
            self.waiting.append((pid, ours))
        return None

    def _request(self) -> tuple[bytes, Limits]:
        while True:
            # A fork of the parent could hold the socket open after the parent's death.
            while not select.select([self.control], [], [], 1)[0]:
                if os.getppid() != self.parent:
                    raise EOFError
            if order := self._order(receive(self.control.fileno())):
                return order

    def _read_request(self, message: bytes) -> tuple[bytes, Limits] | None:
        """Return what a fork has to be told, and the limits. The source of `python -c` comes without the prelude."""
        if (request := marshal.loads(message)) is CANCEL:
            return None
        command, limits, code = list(request[0]), Limits(**request[1]), None
        if command[:2] == ["python", "-c"] and len(command) > 2:
            if not self.wrapper:
                with suppress(SyntaxError, ValueError):  # A new interpreter reports it in the usual way.
                    code = compile("\n" * self.prelude.count("\n") + command[2], "<string>", "exec", dont_inherit=True)
            command[2] = self.prelude + command[2]
        argv = [*self.wrapper, sys.executable if command[0] == "python" else command[0], *command[1:]]
        return pack((["-c", *command[3:]] if code else argv, code, _resource_limits(limits))), limits

    def _await_job(self, channel: socket.socket) -> tuple[list[str], CodeType | None]:
        """Confine this fork, wait for its one job, and tell the server how far that got."""
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for number in HANDLED:  # `signal.signal` would touch many pages to look up the old handler's name.
                _signal.signal(number, _signal.SIG_DFL)
            for number, path in enumerate(self.paths):
                os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
            if self.linux:
                channel.sendmsg([CONFINED], [(*RIGHTS, self.linux.enter().to_bytes(4, sys.byteorder))])
            else:
                channel.sendall(CONFINED)
            own = channel.fileno()
            os.closerange(3, own)
            os.closerange(own + 1, max(256, *self.streams) + 1)
            argv, code, caps = marshal.loads(receive(own))
            for kind, cap in caps:
                resource.setrlimit(kind, (cap, cap))
            channel.sendall(STARTED)
            channel.close()
        except BaseException as error:
            try:
                channel.sendall(f" {error!r}".encode())
            finally:
                os._exit(1)
        return argv, code

    def _watch(self, pid: int, channel: socket.socket, limits: Limits) -> tuple[int, Exceeded | None]:
        word, listeners, _, _ = socket.recv_fds(channel, 1, 1)
        if word == CONFINED:
            try:
                ending = self._wait(Meter(pid, self.root, self.streams, limits, forked=not self.linux), listeners)
            finally:
                for listener in listeners:
                    os.close(listener)
            if (word := channel.recv(4096)) == STARTED:
                return ending
        raise OSError(f"a job could not be started: {(word + channel.recv(4096)).decode().strip()}")

    def _wait(self, meter: Meter, listeners: list[int]) -> tuple[int, Exceeded | None]:
        supervisor, events = None, select.poll()
        for source in (self.control.fileno(), self.woken, *listeners):
            events.register(source, select.POLLIN)
        while not (ended := os.waitpid(meter.leader, os.WNOHANG))[0]:
            if exceeded := meter.exceeded():
                return -signal.SIGKILL, exceeded
            for descriptor, event in events.poll(TICK * 1000):
                if descriptor == self.woken:
                    os.read(self.woken, 4096)
                elif descriptor == self.control.fileno():
                    receive(descriptor)  # It can only be CANCEL.
                    return -signal.SIGKILL, None
                elif event & select.POLLIN:
                    supervisor = supervisor or self.supervise(listeners.pop(), meter)
                    supervisor.answer()
                else:
                    events.unregister(descriptor)
            if os.getppid() != self.parent:
                raise EOFError
        return os.waitstatus_to_exitcode(ended[1]), None


@contextmanager
def _no_library_search() -> Iterator[None]:
    """Let the bindings find the C library among what is already loaded.

    The real `ctypes.util` starts a program to find it, and imports `threading` and more, which slow down every fork.
    """
    import ctypes

    stand_in = sys.modules["ctypes.util"] = vars(ctypes)["util"] = ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = lambda name: None
    yield
    del sys.modules["ctypes.util"], vars(ctypes)["util"]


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


def main(settings: dict[str, Any]) -> None:
    """Serve until the parent goes. In a job's process, run the command and leave as `python -c` would."""
    pid, control = os.getpid(), socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    del os.environ["LD_BIND_NOW"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        server = Server(control, settings)
        argv, code = server.serve()
    except (EOFError, ConnectionError, KeyboardInterrupt):
        pass
    except Exception as error:
        control.sendall(pack(f"{type(error).__name__}: {error}"))
    finally:
        if os.getpid() == pid:
            remove(Path(settings["root"]))
            os.closerange(3, 256)  # The waiting forks leave when their sockets close.
            with suppress(ChildProcessError):
                while True:
                    os.wait()
            os._exit(0)
    if code is None:
        os.execvp(argv[0], argv)
    sys.argv = argv
    sys.path.insert(0, "")
    gc.freeze()  # What the collector lists from here on is the job's own.
    # Cycles through a frozen module would never be finalized.
    sys.modules["__main__"] = server.main if server.prelude else ModuleType("__main__")
    exec(code, vars(sys.modules["__main__"]))
