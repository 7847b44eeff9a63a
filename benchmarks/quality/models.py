"""The models, the cache that all methods share, and the meter on their compiles."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dspy
from dspy.clients.cache import Cache
from dspy.utils.callback import BaseCallback

from aupair_dspy.local import LocalLM

EMBEDDED = ("135M", "360M", "1.7B")
_EMBEDDED_TOKENS = {"sql": 96, "code": 200, "reflection": 384}


def language_model(name: str, purpose: str) -> dspy.LM:
    """Return a size of the embedded model or a litellm model, set up to write "sql", "code" or "reflection"."""
    temperature = 1.0 if purpose == "reflection" else 0.0
    if name in EMBEDDED:
        return LocalLM(name, temperature=temperature, max_tokens=_EMBEDDED_TOKENS[purpose])
    try:
        return dspy.LM(name, temperature=temperature, max_tokens=4096)
    except dspy.LMConfigurationError:  # A reasoning model needs room to think, and takes no temperature.
        return dspy.LM(name, max_tokens=16000)


class SharedCache(Cache):
    """DSPy's cache in a folder, in which a greedy request has one answer whichever optimizer asks."""

    def __init__(self, folder: Path) -> None:
        super().__init__(True, True, str(folder), disk_size_limit_bytes=30 * 2**30)

    def cache_key(self, request: dict[str, Any], ignored_args_for_cache_key: list[str] | None = None) -> str:
        """Leave out the `rollout_id` at temperature 0. AuPair sets one on every request, and DSPy's optimizers none."""
        if request["request"].get("config", {}).get("temperature") == 0:
            request = {**request, "rollout_id": None}
        return super().cache_key(request, ignored_args_for_cache_key)


@dataclass(eq=False)
class Meter(BaseCallback):
    """Counts the answered requests of every model. Cache hits count, so that no rerun or shared answer adds budget.

    Attributes:
        tokens: Input and output tokens together.
        outage: The latest failure of a provider. A prompt that overflows the context is an answered request instead.
    """

    calls: int = 0
    tokens: int = 0
    outage: Exception | None = None

    def __post_init__(self) -> None:
        self._lock = threading.Lock()

    def on_lm_end(self, call_id: str, outputs: Any, exception: Exception | None = None) -> None:
        """Count one request."""
        with self._lock:
            if exception is None:
                self.calls += 1
                self.tokens += (outputs.usage.input_tokens or 0) + (outputs.usage.output_tokens or 0)
            elif isinstance(exception, dspy.ContextWindowExceededError):
                self.calls += 1
            else:
                self.outage = exception
