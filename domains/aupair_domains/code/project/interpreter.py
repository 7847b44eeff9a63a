"""Finds a project's interpreter, and what it has to read."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from aupair_dspy.errors import SetupError

PROBE = """
import sys
del sys.path[0]
import importlib.util, json, os, sysconfig
finders = [module for name, module in list(sys.modules.items()) if name.startswith("__editable__")]
print("\\n" + json.dumps({
    "executable": sys.executable, "version": sys.version_info[:2], "path": sys.path,
    "prefix": sys.prefix, "base": sys.base_prefix, "stdlib": os.path.dirname(os.__file__),
    "scripts": sysconfig.get_path("scripts"), "pytest": bool(importlib.util.find_spec("pytest")),
    "mapped": [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()],
}))
"""


@dataclass(frozen=True)
class Interpreter:
    """A Python installation.

    Attributes:
        readable: Its own files and its packages. Never a whole prefix, which may be a project or a home folder.
        sites: Its folders of installed packages.
        first: The folders of `PYTHONPATH`.
        sources: Other folders that it imports from, such as editable projects.
    """

    executable: str
    has_pytest: bool
    environment: dict[str, str]
    readable: tuple[str, ...]
    sites: tuple[Path, ...]
    first: tuple[Path, ...]
    sources: tuple[Path, ...]


def find_interpreter(root: Path, python: str | os.PathLike[str] | None) -> Interpreter:
    """Ask `python` about itself. By default that is a virtual environment in `root`, the active one, or this one.

    Raises:
        SetupError: It does not run, or is older than 3.8.
    """
    executable = _executable(root, python)
    try:
        done = subprocess.run([executable, "-B", "-c", PROBE], cwd=root, capture_output=True, timeout=60, check=True)
        facts = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        raise SetupError(f"{executable} does not run as Python 3. Give the project's interpreter as python.") from error
    if facts["version"] < [3, 8]:
        raise SetupError(f"{executable} is older than Python 3.8. Give a newer interpreter as python.")
    path = [Path(root, entry).resolve() for entry in facts["path"] if Path(root, entry).exists()]
    own = [Path(facts["stdlib"]).resolve(), *(Path(facts["base"], name).resolve() for name in ("lib", "lib64"))]
    sites = [entry for entry in path if entry.name in ("site-packages", "dist-packages")]
    others = [entry for entry in path if not any(entry.is_relative_to(known) for known in own + sites)]
    # People export their keys in `activate`.
    scripts = [file for file in Path(facts["scripts"]).glob("*") if "activate" not in file.name.lower()]
    readable = [facts["executable"], Path(facts["prefix"], "pyvenv.cfg"), *own, *sites, *filter(Path.is_file, scripts)]
    folders = [str(Path(facts["executable"]).parent), facts["scripts"], os.defpath]
    libraries = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if Path(entry) in own]
    given = [Path(root, entry).resolve() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return Interpreter(
        executable=facts["executable"],
        has_pytest=facts["pytest"],
        environment={"PATH": os.pathsep.join(folders), **({"LD_LIBRARY_PATH": libraries[0]} if libraries else {})},
        readable=tuple(dict.fromkeys(map(str, readable))),
        sites=tuple(sites),
        first=tuple(entry for entry in given if entry in others),
        sources=tuple(dict.fromkeys([*others, *(Path(entry).resolve() for entry in facts["mapped"])])),
    )


def _executable(root: Path, python: str | os.PathLike[str] | None) -> str:
    if python is None:
        inside = [root / ".venv", *(marker.parent for marker in sorted(root.glob("*/pyvenv.cfg")))]
        active = [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
        python = next((home for home in inside + active if (home / "bin" / "python").exists()), sys.executable)
    found = shutil.which(Path(python, "bin", "python")) or shutil.which(python)
    if found is None:
        raise SetupError(f"There is no interpreter {os.fspath(python)!r}. Give its path, such as .venv/bin/python.")
    return str(Path(found).absolute())  # Not resolved: a virtual environment's interpreter is a link.
