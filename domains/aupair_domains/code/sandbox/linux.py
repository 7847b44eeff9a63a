"""Isolation on Linux: Landlock for files, and seccomp for everything else."""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import socket
import termios
from contextlib import suppress
from pathlib import Path

from landlockpy import AccessFS, Ruleset, Scope
from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag, syscall_nr

from .supervisor import SUPERVISED, libc

SYSTEM = """
    /bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/libexec /usr/local/bin /usr/local/lib /nix/store
    /usr/share/zoneinfo /etc/localtime /etc/ld.so.cache /etc/mime.types
    /dev/zero /dev/random /dev/urandom /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu
"""

# A list of what is allowed, so that calls of later kernels and of the x32 interface are refused unseen.
ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile copy_file_range
    open openat creat close close_range dup dup2 dup3 pipe pipe2 fcntl ioctl flock fsync fdatasync ftruncate fadvise64
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink
    symlinkat mknod mknodat mmap mprotect munmap mremap msync madvise mincore brk membarrier
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack restart_syscall
    poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 eventfd2
    pause nanosleep clock_nanosleep alarm getitimer setitimer timerfd_create timerfd_settime timerfd_gettime
    time times gettimeofday clock_gettime clock_getres futex set_robust_list set_tid_address rseq arch_prctl prctl
    socketpair sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    execve exit exit_group wait4 waitid setsid setpgid seccomp landlock_restrict_self
    getpid getppid gettid getuid geteuid getgid getegid getresuid getresgid getgroups getpgrp getpgid getsid
    getrlimit setrlimit prlimit64 getrusage getpriority uname sysinfo getcpu getrandom
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min
"""
# These concern only the descriptor. Others could set flags on a readable file.
IOCTLS = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIONREAD, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)
SIGNALLING_FCNTLS = (8, 15, 1024, 1026)  # F_SETOWN, F_SETOWN_EX, F_SETLEASE, F_NOTIFY
PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 1, 15, 36
CAPABILITY_VERSION, CAP_DAC_READ_SEARCH = 0x20080522, 2
SECCOMP_SET_MODE_FILTER = 1


class Confinement:
    """Prepared once in the server, whose own rights it reduces, and entered by each job."""

    def __init__(self, root: Path, readable: list[str]) -> None:
        with _file_rules(root, [*SYSTEM.split(), *readable]) as files:
            self.rules, truncates = os.dup(files.fileno()), AccessFS.TRUNCATE in files.handled_fs
        self.calls = _job_filter().program
        program = ctypes.byref(_Program(len(self.calls) // 8, self.calls))
        # Going through the bindings would touch, and so copy, many more of the pages that a fork inherits.
        self.restrict = _longs(syscall_nr("landlock_restrict_self"), self.rules, 0)
        self.load = (*_longs(syscall_nr("seccomp"), SECCOMP_SET_MODE_FILTER, FilterFlag.NEW_LISTENER), program)
        self.tie = _longs(syscall_nr("prctl"), PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _drop_capabilities()
        _system_call(*_longs(syscall_nr("prctl"), PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
        _server_filter(landlock_truncates=truncates).load()  # This also gives up new privileges, for jobs too.

    def enter(self) -> int:
        """Confine this process for good. Return the descriptor on which its supervised calls arrive."""
        _system_call(*self.tie)
        _system_call(*self.restrict)
        return _system_call(*self.load)


class _Program(ctypes.Structure):
    _fields_ = (("instructions", ctypes.c_ushort), ("filter", ctypes.c_char_p))


def _file_rules(root: Path, readable: list[str]) -> Ruleset:
    # Rights that an older kernel lacks are dropped here without a word. The filters below cover each of them.
    rules = Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    for path in map(Path, readable):
        with suppress(FileNotFoundError, PermissionError):
            listing = AccessFS.READ_DIR if path.is_dir() else AccessFS.NONE
            rules.allow_path(path, AccessFS.READ_FILE | AccessFS.EXECUTE | listing)
    for path in (Path(os.devnull), root / "io"):
        rules.allow_path(path, AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE)
    rules.allow_path(root / "work", rules.handled_fs & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK))
    return rules


def _server_filter(*, landlock_truncates: bool) -> Filter:
    """The long filter, which jobs inherit so that they need not load it."""
    calls = Filter(default=Action.ERRNO | errno.ENOSYS)
    for number in _known(*ALLOWED.split(), *SUPERVISED, *["truncate"] * landlock_truncates):
        calls.allow(number)
    calls.errno("socket", errno.EACCES)
    for name in ("listxattr", "llistxattr", "flistxattr", "fallocate"):  # Callers fall back on this error alone.
        calls.errno(name, errno.ENOTSUP)
    return calls


def _job_filter() -> Filter:
    """The short filter that takes away what only the server needs, and looks at arguments."""
    calls = Filter()
    for number in _known(*SUPERVISED):
        calls.notify(number)
    # Both seem to succeed and do nothing, so that one signal to the group always ends the whole job.
    calls.errno("setsid", 0)
    calls.errno("setpgid", 0)
    for command in SIGNALLING_FCNTLS:
        calls.errno("fcntl", errno.EPERM, args=[_bits(1, command)])
    for name, flags in (("open", 1), ("openat", 2)):
        for mode in (os.O_RDONLY, os.O_ACCMODE) if _known(name) else ():
            calls.errno(name, errno.EACCES, args=[_bits(flags, os.O_TRUNC | mode, os.O_TRUNC | os.O_ACCMODE)])
    for request in IOCTLS:
        calls.allow("ioctl", args=[_bits(1, request)])
    calls.errno("ioctl", errno.ENOTTY)
    # One end of a datagram pair could send to any socket that has a name.
    calls.allow("socketpair", args=[_bits(0, socket.AF_UNIX), _bits(1, socket.SOCK_STREAM, 0xF)])
    calls.allow("prlimit64", args=[_bits(0, 0)])
    calls.allow("prctl", args=[_bits(0, PR_SET_NAME)])
    for name in ("socketpair", "prlimit64", "prctl", "seccomp"):
        calls.errno(name, errno.EPERM)
    return calls


def _bits(index: int, value: int, mask: int = 0xFFFFFFFF) -> ArgCmp:
    """Match an `int` argument, whose upper half the kernel ignores."""
    return ArgCmp(index, CmpOp.MASKED_EQ, value, mask)


def _known(*names: str) -> list[int]:
    """Return the numbers of the calls that this architecture has."""
    numbers = []
    for name in names:
        with suppress(ValueError):
            numbers.append(syscall_nr(name))
    return numbers


def _longs(*numbers: int) -> tuple[ctypes.c_long, ...]:
    return tuple(map(ctypes.c_long, numbers))


def _system_call(*arguments: object) -> int:
    result: int = libc.syscall(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"system call {arguments[0]} failed")
    return result


def _drop_capabilities() -> None:
    """Make root an ordinary user, but for reaching an interpreter in another user's home. Landlock still applies."""
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    kept = sets[0] & 1 << CAP_DAC_READ_SEARCH
    if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
        raise OSError(ctypes.get_errno(), "capset failed")
