"""Measures a running job against its limits."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .interface import Exceeded, Limits
from .scratch import holds_more

TICK = 0.05
MB = 1 << 20
DISK_SHARE = 0.1  # Of the wait for a disk, which is mostly the doing of others. A loop that syncs must still end.


class Sample(NamedTuple):
    """One process at one moment.

    Attributes:
        state: The states of its threads: `R` is running or waiting for a core, and `D` waiting for a disk.
        unlinked: The size of the deleted files that it keeps open.
    """

    state: bytes
    cpu: float
    memory: int
    unlinked: int = 0


class Meter:
    """Charges a job for its CPU time and for the time when all of it sleeps, so a busy machine costs it nothing."""

    def __init__(self, leader: int, root: Path, streams: list[int], limits: Limits, *, forked: bool) -> None:
        self.leader, self.root, self.streams, self.limits = leader, root, streams, limits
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
        states = b"".join(sample.state for sample in samples)
        if b"R" not in states:
            gap = min(now - self.sampled, 5 * TICK)  # A longer one means that the server was held up too.
            self.asleep += gap * (DISK_SHARE if b"D" in states else 1)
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
        full = any(os.fstat(stream).st_size >= self.limits.file_mb * MB for stream in self.streams[1:])
        return "output" if full else None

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
        samples, streams = [], [os.fstat(stream) for stream in self.streams]
        for pid in self._members():
            with suppress(OSError, ValueError):  # It has just ended.
                samples.append(_from_proc(pid, streams) if sys.platform == "linux" else _from_ps(pid))
        return samples


def _stat(folder: Path) -> list[bytes]:
    """Return the fields that follow the name, starting with the state."""
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _from_proc(pid: int, streams: list[os.stat_result]) -> Sample:
    folder = Path(f"/proc/{pid}")
    fields = _stat(folder)
    state, memory, unlinked = b"", 0, 0
    for thread in (folder / "task").iterdir():
        with suppress(OSError):
            own = _stat(thread)
            state += own[0]
            memory = max(memory, int(own[21]))  # The first thread shows none once it has ended.
    with suppress(OSError):
        files = [descriptor.stat() for descriptor in (folder / "fd").iterdir()]
        files = [file for file in files if not any(os.path.samestat(file, stream) for stream in streams)]
        unlinked = sum({file.st_ino: file.st_blocks * 512 for file in files if not file.st_nlink}.values())
    cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return Sample(state, cpu, memory * os.sysconf("SC_PAGE_SIZE"), unlinked)


def _from_ps(pid: int) -> Sample:
    import subprocess  # Each module that the server loads makes every fork of it slower.

    command = ["/bin/ps", "-o", "state=", "-o", "time=", "-o", "rss=", "-p", str(pid)]
    state, clock, kilobytes = subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
    cpu = sum(float(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))
    return Sample(state[:1].replace("U", "D").encode(), cpu, int(kilobytes) * 1024)
