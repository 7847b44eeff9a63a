"""The folders of one worker: `work` is the job's scratch folder, and `io` can hold its standard streams."""

from __future__ import annotations

import os
from pathlib import Path

ENTRY_BYTES = 16384  # An empty file costs an inode and time to delete, so it is charged too.


def remove(path: Path) -> None:
    """Delete a file, or a tree whatever its permissions and depth. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    import subprocess  # Each module that the server loads makes every fork of it slower.

    # shutil.rmtree gives up on a tree that is deeper than the recursion limit.
    script = 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, path], env={"PATH": os.defpath}, capture_output=True, check=False)


def empty(folder: Path) -> None:
    """Delete all that a folder holds, or raise `OSError`."""
    for name in os.listdir(folder):  # noqa: PTH208
        try:
            os.unlink(f"{folder}/{name}")  # noqa: PTH108
        except OSError:
            remove(folder / name)
            if os.path.lexists(folder / name):
                raise OSError(f"{folder} could not be emptied") from None


def holds_more(folder: Path, limit: int) -> bool:
    """Tell whether a tree takes more than `limit` bytes. One that cannot be measured does."""
    pending = [str(folder)]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    limit -= max(ENTRY_BYTES, entry.stat(follow_symlinks=False).st_blocks * 512)
                    if limit < 0:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            return True
    return limit < 0
