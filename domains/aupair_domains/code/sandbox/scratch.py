"""The folders of one worker: `work` is the job's scratch folder, and `io` holds its three standard streams."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

STREAMS = ("stdin", "stdout", "stderr")
RUNNING = "running"  # A link to the id of the running job, for the parent to end it if the server is killed.
ENTRY_BYTES = 16384  # An empty file costs an inode and time to delete, so it is charged too.


def remove(path: Path) -> None:
    """Delete a file, or a tree whatever its permissions and depth. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    # shutil.rmtree gives up on a tree that is deeper than the recursion limit.
    script = 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }'
    subprocess.run(["/bin/sh", "-c", script, path], env={"PATH": os.defpath}, capture_output=True, check=False)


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
