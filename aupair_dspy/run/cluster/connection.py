"""Joins a Ray cluster, or says quickly why it cannot."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from aupair_dspy.errors import SetupError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_connecting = threading.Lock()
_users: list[str] = []
"""The address that each user of our own connection gave."""


@contextlib.contextmanager
def connection(address: str) -> Iterator[Any]:
    """Yield the module `ray`, connected."""
    try:
        import ray
    except ImportError as error:
        raise SetupError("Scoring on Ray needs its extra. In a clone, run: pip install '.[ray]'") from error
    with _connecting:
        ours = bool(_users) or not ray.is_initialized()
        if not ray.is_initialized():
            _connect(ray, address)
        elif address not in ("auto", *_users, ray.get_runtime_context().gcs_address):
            logger.warning("This process is already connected to Ray, and that connection stands for %s.", address)
        _users.extend([address] * ours)
    try:
        yield ray
    finally:
        if ours:
            with _connecting:
                _users.remove(address)
                if not _users:
                    ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address == "auto":
            address = ray._private.services.get_ray_address_from_environment(address, None)
        _knock(ray, address)
        with (
            # Ray records the command line, which may hold a database's password.
            patch("ray._private.utils.get_entrypoint_name", lambda: "aupair"),
            # Under `uv run` it would upload the working folder, with any file of keys.
            patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        ):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds, as for another version, a missing token or a missing extra.
        raise SetupError(
            f"The Ray cluster at {address} cannot be used ({str(error).strip()}). Give the HOST:PORT that `ray start "
            "--head` printed, or from a machine outside the cluster ray://HOST:10001."
        ) from error


def _knock(ray: Any, address: str) -> None:
    """Raise unless a gRPC server answers. Ray itself would keep trying for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if not url.hostname or not (port := url.port or (url.scheme and 10001)):
        raise ValueError("that is no address")
    # Ray reads "localhost" as this machine's outward address.
    host = url.hostname if url.scheme else ray._private.services.resolve_ip_for_localhost(url.hostname)
    with socket.create_connection((host, int(port)), _CONNECT_SECONDS) as server:
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            server.sendall(_HTTP2_GREETING)
            if server.recv(9)[3:4] != b"\4":
                raise ValueError("another kind of server is there")
