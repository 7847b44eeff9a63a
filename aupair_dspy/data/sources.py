"""Finds a source and yields its rows.

`datasets` resolves hub names, folders, configs and splits, and reads Parquet and Arrow. Text files go to this
package's readers wherever they come from, because those of `datasets` guess types: `007` would become 7.
"""

from __future__ import annotations

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

from aupair_dspy.data.fields import Fields, Row, quoted
from aupair_dspy.data.json_rows import read_json
from aupair_dspy.data.tables import read_table
from aupair_dspy.errors import DataError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Mapping[str, Any]]]

_TABLES = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_HUB = "hf://datasets/"
_MAX_TEXT_BYTES = 2**30

_T = TypeVar("_T")


def find_local(source: str | os.PathLike[str], *names: str) -> Path:
    """Return the first of the files `names` that the folder `source` holds, or else `source` itself.

    Raises:
        DataError: There is no such file or folder.
    """
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise DataError(f"There is no file or folder {path}. Check the path.")
    return next((path / name for name in names if (path / name).is_file()), path)


def read_rows(source: Source, fields: Fields, *, split: str | None, config: str | None, encoding: str) -> Iterator[Row]:
    """Yield the rows of one split. Errors do not name the source: the caller does."""
    if not isinstance(source, str | os.PathLike):
        return _read_object(source, fields, split)
    path = Path(source).expanduser()
    if path.is_dir():
        return _read_repository(str(path.absolute()), fields, split, config, encoding)
    if path.exists():
        return _read_file(path, fields, split, encoding)
    if isinstance(source, str) and (source.startswith(_HUB) or (split and _is_hub_name(source))):
        return _read_repository(_HUB + source.removeprefix(_HUB), fields, split, config, encoding)
    remedy = "Check the path"
    if isinstance(source, str) and (_is_hub_name(source) or re.fullmatch(r"[\w-]+", source)):
        remedy += f". For a data set on the hub, give 'owner/name' and split=, or '{_HUB}owner/name'"
    raise DataError(f"there is no such file or folder (the working folder is {Path.cwd()}). {remedy}.")


def _is_hub_name(source: str) -> bool:
    """Tell `owner/name` from a mistyped path, which has a file's ending or starts in a folder that exists."""
    parts = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)", source)
    return parts is not None and not Path(parts[1]).exists() and not re.search(r"\.[A-Za-z]+$", parts[2])


def _kind(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def _pick(splits: Mapping[str, _T], split: str | None) -> _T:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        cause = "it has several splits" if split is None else f"it has no split {split!r}"
        raise DataError(f"{cause}. Pass split= with one of {quoted(map(str, splits))}.")
    return splits[split]


def _read_file(path: Path, fields: Fields, split: str | None, encoding: str) -> Iterator[Row]:
    kind = _kind(path.name)
    if kind in _WORKBOOKS:
        raise DataError("a workbook cannot be read. Save the sheet as 'CSV UTF-8' and load that file.")
    if kind not in _TABLES + _JSON + _PARQUET:
        raise DataError("its name does not say what it is. End it in .csv, .tsv, .json, .jsonl or .parquet.")
    try:
        if kind in _PARQUET:
            yield from _read_object(_open_parquet(path), fields, split)
        elif path.stat().st_size > _MAX_TEXT_BYTES:
            raise DataError("it is over 1 GiB. Load a sample of it: a few thousand examples are plenty.")
        else:
            yield from _read_text(path.name, path.read_bytes(), fields, split, encoding)
    except OSError as error:
        raise DataError(f"it cannot be read: {error}") from error


def _open_parquet(path: Path) -> Any:
    import datasets
    import pyarrow.parquet  # type: ignore[import-untyped,unused-ignore]

    # `load_dataset("parquet")` would write a cache and report the load to a download counter.
    try:
        with path.open("rb") as file:
            return datasets.Dataset(pyarrow.parquet.ParquetFile(file).read(), fingerprint="in-memory")
    except ValueError as error:
        raise DataError(f"it is not a usable Parquet file: {error}") from error


def _read_text(name: str, data: bytes, fields: Fields, split: str | None, encoding: str) -> Iterable[Row]:
    try:
        text = (gzip.decompress(data) if name.lower().endswith(".gz") else data).decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"line {line}: it is not {encoding} text. Save it as 'CSV UTF-8', or pass its encoding: "
            "encoding='cp1252' for Excel's plain CSV in Western Europe and America, 'utf-16' for its 'Unicode Text'."
        ) from None
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding. Use a name such as 'utf-8' or 'cp1252'.") from None
    except (EOFError, zlib.error) as error:
        raise DataError(f"the compressed file is damaged: {error}") from error
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip("\ufeff").strip():
        raise DataError("the file is empty. Save or export it again.")
    return _pick(read_json(text, fields) if _kind(name) in _JSON else {"train": read_table(text, fields)}, split)


def _read_object(source: Any, fields: Fields, split: str | None) -> Iterator[Row]:
    if isinstance(source, Mapping):
        source = _pick(source, split)
    elif split is not None:
        source = _pick({str(getattr(source, "split", None) or "train"): source}, split)
    if names := getattr(source, "column_names", None):
        # Unwanted columns can be most of the bytes, or images that need a decoder.
        source = source.with_format(None).select_columns(list(dict.fromkeys(fields.match(names).values())))
    if not isinstance(source, Iterable):
        raise DataError("give a path, a hub name, a Dataset or a list of dicts.")
    return ((f"row {number}", row) for number, row in enumerate(source, 1))


def _read_repository(name: str, fields: Fields, split: str | None, config: str | None, encoding: str) -> Iterator[Row]:
    """Stream a hub repository, or a folder laid out like one, so that no copy is left behind to go stale."""
    import datasets
    from datasets.utils.file_utils import xopen

    try:
        if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            yield from _read_object(datasets.load_from_disk(name), fields, split)
            return
        with tempfile.TemporaryDirectory() as cache:
            builder = datasets.load_dataset_builder(name, config, cache_dir=cache)
            files: Sequence[str] = _pick(builder.config.data_files, split)
            if not all(_kind(file) in _TABLES + _JSON for file in files):
                yield from _read_object(builder.as_streaming_dataset(), fields, split)
                return
            for file in files:
                with xopen(file, "rb") as stream:
                    data = stream.read()
                short = PurePath(file).name
                try:
                    yield from ((f"{short}, {at}", row) for at, row in _read_text(short, data, fields, None, encoding))
                except DataError as error:
                    raise DataError(f"{short}, {error}") from None
    except DataError:
        raise
    except Exception as error:  # `datasets`, its file systems and its HTTP client share no base class
        raise DataError(f"it cannot be loaded ({type(error).__name__}: {error}). Check it, or load a file.") from error
