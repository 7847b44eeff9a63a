"""Values as plain JSON, as text, and as stable fingerprints."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

_SCALARS = frozenset([type(None), int, float, bool])
_SEQUENCES = (list, tuple)
_sorted_json = json.JSONEncoder(sort_keys=True).encode


def plain(value: Any) -> Any:
    """Return the value as JSON data, the same in every process. What has no JSON form becomes its `str`."""
    kind = type(value)
    if kind in _SCALARS or (kind is str and value.isascii()):
        return value
    if isinstance(value, str):  # A reply can be cut in the middle of a character, and no provider takes that back.
        return value.encode(errors="replace").decode()
    if isinstance(value, _SEQUENCES):
        return [plain(item) for item in value]
    if kind is dict or isinstance(value, Mapping):
        return {as_text(name): plain(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=as_text)
    return to_jsonable_python(value, fallback=_array_or_text, bytes_mode="base64")


def _array_or_text(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def is_data(value: Any) -> bool:
    """Whether the value has a JSON form throughout. Other objects may differ and yet print alike."""
    try:
        to_jsonable_python(value, fallback=lambda array: array.tolist(), bytes_mode="base64")
    except (AttributeError, ValueError):
        return False
    return True


def as_text(value: Any) -> str:
    """Return a string as it is, and anything else as JSON."""
    data = plain(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False, sort_keys=True)


def digest(*values: Any) -> str:
    """Return a fingerprint that is the same in every process."""
    return hashlib.sha256(_sorted_json(plain(values)).encode()).hexdigest()[:20]
