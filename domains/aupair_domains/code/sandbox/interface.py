"""What a sandbox is given and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

Exceeded = Literal["time", "memory", "output", "disk"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one job may use, all its processes together.

    Attributes:
        seconds: Time spent computing or sleeping. Waiting for a free core does not count.
        memory_mb: Address space of each process, and resident memory of all.
        processes: Processes alive at once.
        threads: Threads alive at once.
        file_mb: Size of one file. Standard output and standard error each count as one.
        disk_mb: Size of the scratch folder.
    """

    seconds: float = 10.0
    memory_mb: int = 2048
    processes: int = 64
    threads: int = 512
    file_mb: int = 64
    disk_mb: int = 256


@dataclass(frozen=True)
class Job:
    """One command, run in a fresh scratch folder.

    Attributes:
        command: The program and its arguments. `python` stands for the sandbox's interpreter. Untrusted source belongs
            in `files`: the source of `python -c` may be compiled, though never run, outside the isolation.
        files: What the folder holds at the start, by relative path.
        stdin: All of standard input.
        limits: What the job may use.
        preload: Trusted modules that a `python -c` command will import. It is a hint that a sandbox may ignore.
        readable: Files and folders of this machine that the job may also read and run, such as another interpreter.
        prelude: The start of the source of `python -c`, if that is trusted and only imports and defines things. It is
            a hint that a sandbox may run that part once, and fork each job from there. Its globals may then never
            be finalized.
    """

    command: tuple[str, ...]
    files: Mapping[str, bytes] = field(default_factory=dict)
    stdin: bytes = b""
    limits: Limits = Limits()
    preload: tuple[str, ...] = ()
    readable: tuple[str, ...] = ()
    prelude: str = ""


@dataclass(frozen=True)
class Result:
    """How a job ended.

    Attributes:
        status: The exit status, or minus the number of the signal that ended the command.
        stdout: Standard output, also of a job that was stopped.
        stderr: Standard error, or its end if it is long.
        exceeded: The limit that the job broke, if any.
    """

    status: int
    stdout: bytes = b""
    stderr: bytes = b""
    exceeded: Exceeded | None = None


class Sandbox(Protocol):
    """Anything that runs a job in isolation. It is called from many threads, and copied along with its domain."""

    def run(self, job: Job) -> Result:
        """Run the job, and end every process that it started.

        Raises:
            OutageError: The sandbox broke. Whatever the job itself does is a `Result`.
            SetupError: Jobs cannot be isolated on this machine.
        """
