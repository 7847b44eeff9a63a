"""Values as plain JSON, as text, and as stable fingerprints."""

import hashlib
import json
from typing import Any

from pydantic_core import to_jsonable_python


def plain(value: Any) -> Any:
    """Return the value as JSON data. What has no JSON form becomes its `str`."""
    return to_jsonable_python(value, fallback=str, bytes_mode="base64")


def as_text(value: Any) -> str:
    """Return a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False, sort_keys=True)


def digest(*values: Any) -> str:
    """Return a fingerprint that is the same in every process."""
    return hashlib.sha256(json.dumps(plain(values), sort_keys=True).encode()).hexdigest()[:20]
