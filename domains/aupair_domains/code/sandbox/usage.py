"""Measures a running job against its limits."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .interface import Exceeded, Limits
from .scratch import holds_more

TICK = 0.05
MB = 1 << 20


class Sample(NamedTuple):
    """One process at one moment. `unlinked` is the size of the deleted files that it keeps open."""

    runnable: bool
    cpu: float
    memory: int
    unlinked: int = 0


class Meter:
    """Charges a job for its CPU time and for the time when all of it sleeps, so a busy machine costs it nothing."""

    def __init__(self, leader: int, root: Path, limits: Limits, *, forked: bool) -> None:
        self.leader, self.root, self.limits = leader, root, limits
        self.forked = forked
        self.started = self.sampled = self.next_scan = time.monotonic()
        self.cpu = self.asleep = 0.0

    def exceeded(self) -> Exceeded | None:
        """Return the limit that is broken, looking at most once a tick.

        Raises:
            TimeoutError: The job gets too little of the machine to be judged.
        """
        now = time.monotonic()
        if now - self.sampled < TICK:
            return None
        samples = self._samples()
        self.cpu = max(self.cpu, sum(sample.cpu for sample in samples))
        if not any(sample.runnable for sample in samples):
            self.asleep += min(now - self.sampled, 5 * TICK)  # A longer gap means that the server was held up too.
        self.sampled = now
        overdue = now - self.started > 30 * self.limits.seconds + 30
        # Children that nobody waits for take their CPU time with them, so a job that forks is blamed for being late.
        if self.cpu + self.asleep > self.limits.seconds or (overdue and self.forked):
            return "time"
        if overdue:
            raise TimeoutError("the machine is too busy to run a test")
        if sum(sample.memory for sample in samples) > self.limits.memory_mb * MB:
            return "memory"
        if now >= self.next_scan:
            before = time.process_time()
            if holds_more(self.root / "work", self.limits.disk_mb * MB - sum(sample.unlinked for sample in samples)):
                return "disk"
            self.next_scan = now + 5 * (time.process_time() - before)  # Or a large project would cost a whole core.
        return "output" if self.flooded() else None

    def flooded(self) -> bool:
        """Tell whether an output stream is full."""
        return any(
            (self.root / "io" / name).stat().st_size >= self.limits.file_mb * MB for name in ("stdout", "stderr")
        )

    def count(self) -> tuple[int, int]:
        """Return the numbers of processes and threads."""
        members, threads = self._members(), 0
        for pid in members:
            with suppress(OSError):
                threads += int(_stat(Path(f"/proc/{pid}"))[17])
        return len(members), threads

    def _members(self) -> list[int]:
        if not self.forked or sys.platform != "linux":
            return [self.leader]
        members = []
        for entry in Path("/proc").iterdir():
            with suppress(OSError, ValueError):
                if os.getsid(int(entry.name)) == self.leader:
                    members.append(int(entry.name))
        return members

    def _samples(self) -> list[Sample]:
        samples = []
        for pid in self._members():
            with suppress(OSError, ValueError):  # It has just ended.
                samples.append(_from_proc(pid) if sys.platform == "linux" else _from_ps(pid))
        return samples


def _stat(folder: Path) -> list[bytes]:
    """Return the fields that follow the name, starting with the state."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _from_proc(pid: int) -> Sample:
    folder = Path(f"/proc/{pid}")
    fields = _stat(folder)
    runnable, memory, unlinked = False, 0, 0
    for thread in (folder / "task").iterdir():
        with suppress(OSError):
            own = _stat(thread)
            runnable |= own[0] == b"R"
            memory = max(memory, int(own[21]))  # The first thread shows none once it has ended.
    with suppress(OSError):
        files = [descriptor.stat() for descriptor in (folder / "fd").iterdir()]
        unlinked = sum({file.st_ino: file.st_blocks * 512 for file in files if not file.st_nlink}.values())
    cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Sample(runnable, cpu, memory * os.sysconf("SC_PAGE_SIZE"), unlinked)


def _from_ps(pid: int) -> Sample:
    command = ["/bin/ps", "-o", "state=", "-o", "time=", "-o", "rss=", "-p", str(pid)]
    state, clock, kilobytes = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    cpu = sum(float(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
    return Sample(state.startswith("R"), cpu, int(kilobytes) * 1024)
