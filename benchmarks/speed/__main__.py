"""Print the speed table, with each peer measured in the same run.

    python -m benchmarks.speed DATA [NAME ...]

Run it from the repository's root. DATA is the folder of public data sets, and names pick some of the rows. The project
and its peers are installed once into .venv-speed, where each module runs in a process of its own.
"""

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import venv
from dataclasses import asdict
from pathlib import Path

from benchmarks.speed.row import Row

MODULES = ("scoring_code", "scoring_sql", "answering", "compiling", "commands", "embedded", "resuming")
ROOT = Path(__file__).resolve().parents[2]
PEERS = Path(__file__).with_name("requirements.txt")
ENVIRONMENT = ROOT / ".venv-speed"
PYTHON = ENVIRONMENT / "bin" / "python"


def install() -> None:
    """Build the environment, unless it was built from the same requirements."""
    wanted, stamp = PEERS.read_bytes() + (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / "installed"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    venv.create(ENVIRONMENT, symlinks=True, with_pip=True)
    subprocess.run([PYTHON, "-m", "pip", "install", "-q", "uv"], stdout=sys.stderr, check=True)
    command = [PYTHON, "-m", "uv", "pip", "install", "-q", "--compile-bytecode", "-e", ".[local]", "-r", PEERS]
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    stamp.write_bytes(wanted)


def rows_of(name: str, data: Path) -> list[Row] | None:
    """Run a module in the environment, and return its rows, or `None` if it failed."""
    settings = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.NamedTemporaryFile() as result:
        command = [PYTHON, "-m", __package__, data, name, "--into", result.name]
        failed = subprocess.run(command, cwd=ROOT, env=settings, stdout=sys.stderr).returncode
        return None if failed else [Row(**row) for row in json.load(result)]


def hardware() -> str:
    """Describe this machine."""
    details = Path("/proc/cpuinfo")
    named = details.exists() and re.search(r"model name\s*: (.*)", details.read_text())
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    processor = named[1] if named else platform.machine()
    return f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()}, Python {platform.python_version()}"


def main() -> None:
    """Print the table. A missed target is a result; a module that fails is an error."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(MODULES))
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data, names = options.data.resolve(), options.names or MODULES
    if not data.is_dir() or not set(names) <= set(MODULES):
        parser.error(f"Give the folder of data sets, then any of {', '.join(MODULES)}.")
    if options.into:
        rows = importlib.import_module(f"{__package__}.{names[0]}").measure(data)
        options.into.write_text(json.dumps(list(map(asdict, rows))))
        return
    install()
    measured = {name: rows_of(name, data) for name in names}
    print(f"{hardware()}\n\n| Work | AuPair | Peer | Result | Target | Met |\n|---|---|---|---|---|---|")
    for row in (row for rows in measured.values() for row in rows or ()):
        met = {True: "yes", False: "**no**", None: ""}[row.met]
        print(f"| {row.work} | {row.ours} | {row.peer} | {row.result} | {row.target} | {met} |")
    if failed := [name for name, rows in measured.items() if rows is None]:
        sys.exit(f"These failed, with the errors above: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
