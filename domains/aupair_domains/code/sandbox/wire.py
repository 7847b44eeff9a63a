"""Messages between the parent, a server and its forks, which all run the same interpreter. No job ever sends one."""

from __future__ import annotations

import marshal
import os

CANCEL = None
"""What the parent sends to end the running job. Between jobs it means nothing."""


def pack(value: object) -> bytes:
    """Return a message as it is sent."""
    body = marshal.dumps(value)  # type: ignore[arg-type]
    return len(body).to_bytes(4) + body


def receive(descriptor: int) -> bytes:
    """Return the next message for `marshal.loads`, and raise `EOFError` if the other end is gone."""
    return _read(descriptor, int.from_bytes(_read(descriptor, 4)))


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := os.read(descriptor, size - len(data))):
            raise EOFError
        data += chunk
    return data
