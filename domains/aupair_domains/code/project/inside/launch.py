"""Finishes the scratch copy, then becomes the test command. Standard output is kept for notes."""

import json
import os
import sys
from pathlib import Path

work = Path.cwd()
spec = json.loads((work / "tools" / "spec.json").read_bytes())
for name in spec["programs"]:
    Path(name).chmod(0o755)
for name, target in spec["links"].items():
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(target)
for name in ("home", "tmp"):
    Path(name).mkdir()

notes = Path(f"/dev/fd/{os.dup2(1, 99)}")
os.dup2(2, 1)
os.chdir("project")
os.environ.update(
    spec["environment"],
    HOME=str(work / "home"),
    TMPDIR=str(work / "tmp"),
    PYTHONPATH=str(work / "tools"),
    PYTHONDONTWRITEBYTECODE="1",
    PYTEST_PLUGINS="aupair_pytest",
    AUPAIR_NOTES=str(notes.resolve() if notes.is_file() else notes),  # By name, it also reaches subprocesses.
)
try:
    os.execvp(spec["command"][0], spec["command"])
except OSError as error:
    print(f"{spec['command'][0]}: {error.strerror}", file=sys.stderr)
    sys.exit(127)
