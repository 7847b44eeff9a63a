"""A small language model that runs on the CPU and needs no key. Install it with the `local` extra."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import dspy

__all__ = ["LocalLM"]


def LocalLM(
    model: str | Path = "HuggingFaceTB/SmolLM2-360M-Instruct",
    *,
    temperature: float = 0.0,
    max_tokens: int = 512,
    **options: Any,
) -> dspy.LM:
    """Return an ordinary `dspy.LM` that runs on this machine, downloading and converting the model the first time.

    Args:
        model: "135M", "360M" or "1.7B" for that size of SmolLM2, or the hub name or folder of a model like them.
        temperature: 0 is greedy.
        max_tokens: The most tokens in one reply.
        **options: Passed to `dspy.LM`, such as `cache`, `stop` or `n`.

    Raises:
        SetupError: The `local` extra is missing, or the model cannot be fetched or is of another kind.
    """
    import dspy

    from aupair_dspy.local.engine import AsyncEngine, Engine
    from aupair_dspy.local.weights import converted, full_name

    name = full_name(model)
    return dspy.LM(
        # The folder's name has a digest of its source, so DSPy's cache never mixes up two models.
        f"local/{converted(name).name}",
        engine=Engine(name),
        async_engine=AsyncEngine(name),
        temperature=temperature,
        max_tokens=max_tokens,
        **options,
    )
