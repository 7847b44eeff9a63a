"""A verified change to one file: its diff, and writing it."""

from __future__ import annotations

import difflib
import io
import os
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from aupair_dspy.errors import StorageError


@dataclass(frozen=True)
class Patch:
    """A fix that has passed the tests.

    Attributes:
        path: The file.
        name: Its path in the diff: from the top of the git repository, or else from the folder to apply it in.
        before: The content that the fix was made for.
        after: The content that passed.
    """

    path: Path
    name: str
    before: bytes = field(repr=False)
    after: bytes = field(repr=False)

    @property
    def diff(self) -> bytes:
        """A unified diff for `git apply` or `patch -p1`. It is bytes, as it has the file's encoding and line ends."""
        old, new = (_quoted(f"{side}/{self.name}") for side in "ab")
        tab = b"\t" * (b" " in old)
        sides = [io.BytesIO(content).readlines() for content in (self.before, self.after)]
        lines = difflib.diff_bytes(difflib.unified_diff, sides[0], sides[1], old + tab, new + tab)
        ended = [line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines]
        return b"".join([b"diff --git %s %s\n" % (old, new), *ended])

    def apply(self) -> None:
        """Write the fix in one step, keeping the file's mode and owner.

        Raises:
            StorageError: The file has changed since the fix was made for it, or cannot be written. It stays as it is.
        """
        try:
            with tempfile.TemporaryDirectory(prefix=".aupair-", dir=self.path.parent) as folder:
                draft, state = Path(folder, "draft"), self.path.stat()
                draft.write_bytes(self.after)
                shutil.copymode(self.path, draft)
                if (draft.stat().st_uid, draft.stat().st_gid) != (state.st_uid, state.st_gid):
                    os.chown(draft, state.st_uid, state.st_gid)
                with self.path.open("r+b") as file:  # For writing, so that a read-only file is refused.
                    if file.read() != self.before:
                        raise StorageError(f"{self.path} has changed since it was read, and was left alone. Try again.")
                draft.replace(self.path)
        except OSError as error:
            raise StorageError(f"{self.path} cannot be written: {error.strerror}. Apply the diff instead.") from error


def _quoted(name: str) -> bytes:
    plain = os.fsencode(name)
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], plain)
    return plain if escaped == plain else b'"%s"' % escaped
