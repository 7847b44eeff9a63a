"""Fingerprints of what a run depends on. They are hashes, so they carry no secret."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import dspy

from aupair_dspy.parsing import undisturbed
from aupair_dspy.plain import digest

_ADDRESS = ("api_base", "base_url", "api_version", "custom_llm_provider")
_CONNECTION = (*_ADDRESS, "api_key", "timeout", "headers", "extra_headers", "extra_query", "azure_ad_token_provider")
_OURS = ("aupair_dspy", "aupair_domains", "dspy")
_recent_digest = functools.lru_cache(64)(digest)


def endpoint(lm: dspy.BaseLM, options: Mapping[str, Any] | None = None) -> str:
    """Fingerprint where requests go, whether that is set on the model, on the call or in the environment."""
    settings = {**lm.kwargs, **(options or {})}
    provider = lm.model.partition("/")[0].upper().removesuffix("_CHAT")
    engine = None if isinstance(lm.engine, str) else type(lm.engine).__qualname__
    addresses = tuple(map(settings.get, _ADDRESS))
    variables = tuple(os.environ.get(f"{provider}_{name}") for name in ("API_BASE", "BASE_URL"))
    return _recent_digest(engine, addresses, variables)


def of_models(lms: list[dspy.BaseLM]) -> dict[str, str]:
    """Fingerprint models. A new key, timeout or header is not a new model."""
    settings = [{name: value for name, value in lm.kwargs.items() if name not in _CONNECTION} for lm in lms]
    return {
        "model": ", ".join(lm.model for lm in lms),
        "endpoint": digest([endpoint(lm) for lm in lms]),
        "model setting": digest(settings, type(dspy.settings.adapter).__name__),
    }


def of_object(thing: Any, depth: int = 2) -> Any:
    """Describe a function or an object by its name, the user's source for it, and its constructor's arguments."""
    if thing is None or isinstance(thing, str | int | float | os.PathLike):
        return thing
    if isinstance(thing, list | tuple):
        return [of_object(item, depth) for item in thing]
    maker = thing if inspect.isroutine(thing) or inspect.isclass(thing) else type(thing)
    described: list[Any] = [maker.__qualname__, _source(maker)]
    if depth and maker is type(thing) and inspect.isfunction(maker.__init__):
        names = inspect.signature(maker.__init__).parameters.keys() - {"examples"}
        attributes = getattr(thing, "__dict__", {})
        described.append({name: of_object(attributes[name], depth - 1) for name in names & attributes.keys()})
    return described


def _source(maker: Any) -> str | None:
    # An upgrade of this package or of DSPy must not lock users out of their runs.
    if (getattr(maker, "__module__", None) or "").partition(".")[0] in _OURS:
        return None
    try:
        with undisturbed():  # To find a class, inspect parses its file.
            return inspect.getsource(maker)
    except (OSError, TypeError):
        return None
