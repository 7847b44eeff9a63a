"""The append-only record of a run: one JSON object a line, each with a checksum. See docs/formats.md."""

from __future__ import annotations

import gc
import json
import os
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import filelock
import pydantic_core

from aupair_dspy.errors import StorageError

VERSION = 1
JOURNAL, PORTFOLIO = "journal.jsonl", "portfolio.json"
EVALUATIONS = "evaluation-*.jsonl"
"""The evaluations' journals. The star stands for a fingerprint."""
Record = dict[str, Any]

_GC_THRESHOLD = 10_000
"""While earlier records are held. Searching them for garbage at the usual rate takes a third of a long resume."""
_OPENING = b'{"crc": "'
_BODY = len(_OPENING) + len(b'12345678", ')


class Journal:
    """What earlier runs recorded, and a place to record more. Without a file it records nothing."""

    def __init__(self, file: IO[bytes] | None = None, records: Iterator[Record] | None = None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._fault: OSError | None = None
        self._past: dict[str, dict[Any, Record]] = defaultdict(dict)
        for record in records or ():
            self._past[record["type"]][record["id"]] = record

    @property
    def recording(self) -> bool:
        """Whether records reach a file."""
        return self._file is not None

    def past(self, kind: str) -> Mapping[Any, Record]:
        """Return the records of one type that were there on opening, by id, in order."""
        return self._past[kind]

    def append(self, kind: str, key: str | int, /, **fields: Any) -> None:
        """Hand a record to the operating system, so that it survives the death of this process."""
        if self._file is None:
            return
        body = json.dumps({"type": kind, "id": key, **fields}).encode()[1:]
        line = b'%s%08x", %s\n' % (_OPENING, zlib.crc32(body), body)
        with self._writing():
            while line:
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Put the records on disk, so that they survive a power cut too."""
        if self._file is not None:
            with self._writing():
                os.fsync(self._file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                # A record after a torn one would turn a harmless torn tail into damage in the middle.
                if self._fault is not None:
                    raise self._fault
                yield
            except OSError as error:
                self._fault = error
                raise StorageError(
                    f"The journal cannot be written: {error.strerror}. What it holds is safe. "
                    "Make room or mend the disk, then run the same thing again to go on."
                ) from error


def read(path: Path) -> Iterator[Record]:
    """Yield a journal's records, the header first. A torn last line is left out.

    Raises:
        StorageError: The file is damaged further up, is no journal, or has a newer format.
    """
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n") and (number > 1 or _OPENING.startswith(line[: len(_OPENING)])):
                return
            try:
                record = _parse(line)
                if number == 1 and record["version"] > VERSION:
                    raise StorageError(
                        f"{path} has format {record['version']}, and this release reads up to {VERSION}. "
                        "Upgrade aupair-dspy."
                    )
                intact = int(record["crc"], 16) == zlib.crc32(line[_BODY:].rstrip())
            except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
                intact = False
            if not intact:
                raise StorageError(
                    f"{path} is damaged at line {number}. Restore it from a copy, delete that line to pay again for "
                    "what it held, or choose another run_dir."
                )
            yield record


def _parse(line: bytes) -> Any:
    try:
        return pydantic_core.from_json(line)  # Twice as quick, and records share their keys.
    except ValueError:  # It refuses half a character and deep nesting, both of which a reply may hold.
        return json.loads(line)


@contextmanager
def opened(path: Path | None, fingerprint: Mapping[str, Any]) -> Iterator[Journal]:
    """Open or start the journal at `path` for this process alone.

    Raises:
        StorageError: It is in use, unreadable, or was written for something other than `fingerprint`.
    """
    if path is None:
        yield Journal()
        return
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=0))
            file = stack.enter_context(path.open("a+b", buffering=0))
        except filelock.Timeout:
            raise StorageError(f"Another run is using {path.parent}. Wait for it, or choose another run_dir.") from None
        except OSError as error:
            raise StorageError(f"{path} cannot be opened: {error.strerror}. Choose another run_dir.") from error
        if file.tell() and 0 < (thresholds := gc.get_threshold())[0] < _GC_THRESHOLD:
            stack.callback(gc.set_threshold, *thresholds)
            gc.set_threshold(_GC_THRESHOLD)
        journal = Journal(file, read(path))
        header = journal.past("header").get(0)
        # A run that never got an answer, as under a mistyped model name, has nothing that could be replayed wrongly.
        if header is not None and (
            journal.past("verdict") or any("reply" in r for r in journal.past("ended").values())
        ):
            _require_same(path, header["fingerprint"], fingerprint)
        _drop_torn_line(file)
        if header is None or header["fingerprint"] != fingerprint:
            journal.append("header", 0, version=VERSION, fingerprint=fingerprint)
        yield journal
        journal.sync()


def _drop_torn_line(file: IO[bytes]) -> None:
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(0, end - 2**16))
        kept = file.read(end - start).rfind(b"\n") + 1
        end = start + kept
        if kept:
            break
    file.truncate(end)


def _require_same(path: Path, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [name for name in then if then[name] != now.get(name)]
    if changed:
        detail = f" (it was {then['model']}, and is now {now['model']})" if "model" in changed else ""
        raise StorageError(
            f"The run in {path.parent} was made with another {' and another '.join(changed)}{detail}. Change that "
            "back to go on, or choose another run_dir. To reuse this run's pairs there, pass it as compile(pairs=...)."
        )
