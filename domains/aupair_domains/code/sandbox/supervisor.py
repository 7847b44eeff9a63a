"""Decides the system calls of a Linux job that neither Landlock nor a fixed filter can judge."""

from __future__ import annotations

import ctypes
import errno
import os
from contextlib import suppress
from pathlib import Path

from seccompy import syscall_name
from seccompy.notify import Listener, Notification, RespFlag

from .usage import Meter

STARTS = ("clone", "fork", "vfork")
SIGNALS = ("kill", "tkill", "tgkill")
METADATA = ("chmod", "fchmod", "fchmodat", "utimensat")
SUPERVISED = STARTS + SIGNALS + METADATA

AT_FDCWD, AT_SYMLINK_NOFOLLOW, PATH_MAX = -100, 0x100, 4096
CLONE_THREAD, CLONE_PARENT, CLONE_NAMESPACES = 0x10000, 0x8000, 0x7E020000

libc = ctypes.CDLL(None, use_errno=True)


class Supervisor:
    """Caps a job's processes, keeps its signals among them, and keeps changes of mode and time in its folder."""

    def __init__(self, descriptor: int, meter: Meter) -> None:
        self.listener = Listener(descriptor)
        self.meter = meter
        self.processes = self.threads = 1  # Upper bounds, as exits are not seen.

    def answer(self) -> None:
        """Decide one waiting call."""
        with suppress(OSError):  # The caller may be gone at any moment.
            call = self.listener.recv()
            name = syscall_name(call.nr)
            try:
                if name in STARTS:
                    self._admit(call.args[0] if name == "clone" else 0)
                elif name in SIGNALS:
                    self._check_target(_signed(call.args[0]))
                else:
                    self._change_metadata(name, call)
            except (OSError, OverflowError) as error:
                self.listener.respond(call.id, error=getattr(error, "errno", None) or errno.EPERM)
            else:
                self.listener.respond(call.id, flags=RespFlag.NONE if name in METADATA else RespFlag.CONTINUE)

    def _admit(self, flags: int) -> None:
        # RLIMIT_NPROC is no use here: it counts all of a user's processes, and none of root's.
        if flags & (CLONE_NAMESPACES | CLONE_PARENT):
            raise PermissionError
        process = not flags & CLONE_THREAD
        self.meter.forked |= process
        if self._full(process):
            self.processes, self.threads = self.meter.count()
            if self._full(process):
                raise OSError(errno.EAGAIN, "too many processes")
        self.processes += process
        self.threads += 1

    def _full(self, process: bool) -> bool:
        limits = self.meter.limits
        return self.threads >= limits.threads or (process and self.processes >= limits.processes)

    def _check_target(self, target: int) -> None:
        if target not in (0, -self.meter.leader) and (target < 0 or os.getsid(target) != self.meter.leader):
            raise PermissionError

    def _change_metadata(self, name: str, call: Notification) -> None:
        """Make the change on the job's behalf. Letting its call go on would let it swap the path after the check."""
        first, second, third, flags = call.args[:4]
        folder, address, value = {"chmod": (AT_FDCWD, first, second), "fchmod": (first, 0, second)}.get(
            name, (first, second, third)
        )
        start = f"/proc/{call.pid}/" + ("cwd" if _signed(folder) == AT_FDCWD else f"fd/{_signed(folder)}")
        path = os.fsdecode(_peek(call.pid, address, PATH_MAX).partition(b"\0")[0]) if address else ""
        no_follow = os.O_NOFOLLOW if name == "utimensat" and flags & AT_SYMLINK_NOFOLLOW else 0
        descriptor = os.open(Path(start, path), os.O_PATH | no_follow)
        try:
            pinned = Path(f"/proc/self/fd/{descriptor}")
            if self.meter.root / "work" not in pinned.readlink().parents:
                raise PermissionError
            if name != "utimensat":
                pinned.chmod(value & 0o777 | (0o500 if pinned.is_dir() else 0))  # The meter has to look inside.
            elif libc.utimensat(AT_FDCWD, bytes(pinned), _peek(call.pid, value, 32).ljust(32) if value else None, 0):
                raise OSError(ctypes.get_errno(), "utimensat failed")
        finally:
            os.close(descriptor)


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _peek(pid: int, address: int, size: int) -> bytes:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
