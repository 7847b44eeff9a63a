"""What travels to a Ray worker, and what runs there."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import threading
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import cloudpickle
import dspy
from cachetools import LRUCache

from aupair_dspy.domain import Domain
from aupair_dspy.errors import OUTAGES, AuPairError, DataError, SetupError

_Kind = Literal["done", "needs a model", "outage", "bad data", "failed"]
_loaded: LRUCache[tuple[object, ...], Domain] = LRUCache(4)
"""On a worker: recent domains, with whatever they have cached."""
_wants_a_model = threading.Event()


class Parcel(NamedTuple):
    """What a worker needs to take the domain up. It fetches the pickle that `ref` stands for only once."""

    digest: str
    folder: Path
    version: str
    ref: Any


class Reply(NamedTuple):
    """What a worker made of a call. Errors travel as text, which always unpickles and which Ray does not log."""

    kind: _Kind
    value: Any
    node: str = ""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out models, which hold keys and past prompts. Workers call none."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, dspy.BaseLM):
            return dspy.LM, (thing.model,)
        if isinstance(thing, dspy.Embedder) and isinstance(thing.model, str):
            return dspy.Embedder, (_refuse,)
        return super().reducer_override(thing)


def pickled(thing: Any, name: str) -> bytes:
    """Return the thing without its models, or raise a `SetupError` that calls it `name`."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except Exception as error:
        raise SetupError(
            f"{name} cannot be sent to Ray ({error}). Make locks, connections and open files where they are used, "
            "or leave them out in __getstate__."
        ) from error
    return file.getvalue()


def _refuse(*arguments: Any, **options: Any) -> None:
    _wants_a_model.set()  # The user's code may swallow the error.
    raise SetupError("No model is called from a Ray worker.")


def work(parcel: Parcel, method: str | None, blob: bytes) -> Reply:
    """Run on a worker, which has one task at a time. It may have the user's own tasks next, so it is left as it was."""
    import ray

    context = ray.get_runtime_context()
    node = context.get_node_id()
    kind: _Kind
    at_home = parcel.folder.is_dir() and not context.runtime_env.get("working_dir")
    _wants_a_model.clear()
    try:
        with (
            contextlib.chdir(parcel.folder if at_home else "."),
            patch.object(sys, "path", [*sys.path, str(Path.cwd())]),
            patch.multiple(dspy.BaseLM, __call__=_refuse, acall=_refuse),
            dspy.context(lm=dspy.LM("unavailable/model"), trace=[]),
        ):
            if (key := parcel[:3]) not in _loaded:
                if (found := version("aupair-dspy")) != parcel.version:
                    raise SetupError(f"it has aupair-dspy {found}, not {parcel.version}")
                _loaded[key] = pickle.loads(ray.get(parcel.ref))
            reply = Reply("done", method and getattr(_loaded[key], method)(*pickle.loads(blob)), node)
    except Exception as error:
        kind = "outage" if isinstance(error, OUTAGES) else "bad data" if isinstance(error, DataError) else "failed"
        reply = Reply(kind, (str(error) if isinstance(error, AuPairError) else repr(error)).rstrip("."), node)
    return Reply("needs a model", None, node) if _wants_a_model.is_set() else reply
