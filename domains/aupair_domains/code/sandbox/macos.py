"""Isolation on macOS, through `sandbox-exec`."""

from __future__ import annotations

from pathlib import Path

SYSTEM = """
    /bin /usr/bin /usr/lib /usr/share /System/Library /System/Volumes/Preboot/Cryptexes /private/var/db/dyld
    /private/var/db/timezone /opt/homebrew/Cellar /usr/local/Cellar /dev/zero /dev/random /dev/urandom
"""

# Forking stays denied: macOS can neither cap a job's processes nor keep them in one group.
PROFILE = """
(version 1)
(deny default)
(allow process-exec file-read-metadata)
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.") (sysctl-name-prefix "kern.os")
    (sysctl-name "kern.hostname") (sysctl-name "kern.version") (sysctl-name "kern.usrstack64"))
(allow signal process-info-pidinfo (target self))
(allow file-read* (literal "/") (subpath "/dev/fd"))
(allow file-read* file-write-data (literal "/dev/null") (subpath (param "IO")))
(allow file-read* file-write* (subpath (param "WORK")))
"""


def wrapper(root: Path, readable: list[str]) -> list[str]:
    """Return what goes in front of a command to confine it. Paths are parameters, so they need no quoting."""
    paths = {f"READ{place}": Path(path).resolve() for place, path in enumerate([*SYSTEM.split(), *readable])}
    rules = "".join(f'(allow file-read* file-map-executable (subpath (param "{name}")))\n' for name in paths)
    paths |= {"WORK": root / "work", "IO": root / "io"}
    parameters = [word for name, path in paths.items() for word in ("-D", f"{name}={path}")]
    return ["/usr/bin/sandbox-exec", *parameters, "-p", PROFILE + rules]
