"""Decides which files of a project go into its scratch copy, and reads them."""

from __future__ import annotations

import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from aupair_dspy.errors import DataError, SetupError

MAX_FILES, MAX_MB = 100_000, 1000

# Left out even if git tracks them, or if nothing says to ignore them.
PRIVATE = re.compile(
    r"(^|/)(\.env(?!\.(example|sample|template)$)([._-][^/]*)?|[^/]*\.env|\.envrc|\.netrc|\.pypirc|\.npmrc"
    r"|\.git-credentials|\.ssh|\.aws|\.gnupg|\.git|\.hg|\.svn|__pycache__)(/|$)"
)
# Caches are left out. What a build leaves among the sources is kept though ignored, as the package needs it to load.
PATTERNS = "node_modules/ .venv/ .tox/ .nox/ .*_cache/ .hypothesis/ !_version.py !*.*.so !*.egg-info/"


@dataclass
class Snapshot:
    """The content of a scratch copy, by path within it."""

    files: dict[str, bytes] = field(default_factory=dict)
    programs: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)

    def add(self, root: Path, names: Iterable[str], place: str) -> None:
        """Read files of `root` into the folder `place`. Links that lead out of `root` are left out.

        Raises:
            DataError: The copy would be too large.
        """
        states = dict(_states(root, names))
        size = sum(state.st_size for state in states.values()) + sum(map(len, self.files.values()))
        if len(self.files) + len(states) > MAX_FILES or size > MAX_MB << 20:
            raise DataError(
                f"{root} has more than {MAX_FILES:,} files or {MAX_MB:,} MB to copy. "
                "List its data in .gitignore, or give a smaller folder as repo."
            )
        for name, state in states.items():
            path = root / name
            if stat.S_ISLNK(state.st_mode):
                if (target := Path(os.path.realpath(path))).is_relative_to(root):
                    self.links[f"{place}/{name}"] = os.path.relpath(target, path.parent)
            elif stat.S_ISREG(state.st_mode) and os.access(path, os.R_OK):
                self.files[f"{place}/{name}"] = path.read_bytes()
                self.programs += [f"{place}/{name}"] * bool(state.st_mode & stat.S_IXUSR)


def listing(root: Path) -> list[str]:
    """Return the files of a folder that git would not ignore, be it a repository or not, without private ones."""
    command = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    command += [f"--exclude={pattern}" for pattern in PATTERNS.split()]
    if not (found := git(root, *command)):  # No repository, or one that ignores this whole folder.
        with tempfile.TemporaryDirectory(prefix="aupair-") as empty:
            git(Path(empty), "init", "--bare", "--template=")
            found = git(root, f"--git-dir={empty}", "--work-tree=.", *command)

    @cache
    def is_plain(folder: str) -> bool:
        """Tell a folder of the project from an environment, and from a link that has replaced a tracked folder."""
        path = root / folder
        odd = path.is_symlink() or path.name == "site-packages"
        odd = odd or any((path / marker).exists() for marker in ("pyvenv.cfg", "conda-meta"))
        return not folder or (not odd and is_plain(folder.rpartition("/")[0]))

    names = []
    for name in sorted({name.rstrip("/") for name in found.split("\0")} - {"", "."}):
        if PRIVATE.search(name) or not is_plain(name.rpartition("/")[0]):
            continue
        nested = os.path.lexists(f"{root}/{name}/.git") and is_plain(name)
        names += [f"{name}/{inner}" for inner in listing(root / name)] if nested else [name]
    return names


def stamp(root: Path, names: Iterable[str]) -> int:
    """Return a number that changes when one of the files does."""
    return hash(tuple((name, state.st_size, state.st_ctime_ns) for name, state in _states(root, names)))


def git(folder: Path, *arguments: str) -> str:
    """Return what a git command prints, or "" if it fails."""
    # In a git hook, these would point at the hook's repository.
    environment = {name: value for name, value in os.environ.items() if not re.match("GIT_(DIR|WORK_|INDEX_)", name)}
    try:
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    except FileNotFoundError:
        raise SetupError("git is needed to tell which files are ignored, and was not found. Install it.") from None
    return "" if done.returncode else os.fsdecode(done.stdout)


def _states(root: Path, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        try:
            yield name, os.lstat(f"{root}/{name}")
        except (FileNotFoundError, NotADirectoryError):  # Tracked, but deleted.
            continue
