"""The embedded model on a compile's prompts, against one call at a time on the same runtime."""

import time
from pathlib import Path
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from aupair_domains.sql import TextToSQL, load_spider
from aupair_dspy import AuPair, Recipe
from aupair_dspy.local import LocalLM
from benchmarks.speed.row import Row

CALLS = 170
EVERY = 6
"""The peer answers one prompt in so many."""


class Prompts(BaseCallback):
    """Keeps the signature, demos and inputs of each call."""

    def __init__(self) -> None:
        self.seen: list[dict[str, Any]] = []

    def on_adapter_format_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self.seen.append(inputs)


def measure(data: Path) -> list[Row]:
    """Time a whole compile on Spider's `flight_1`, then a sample of its prompts."""
    lm, prompts = LocalLM(max_tokens=96, cache=False), Prompts()
    lm("Hello.", max_tokens=1)  # Loads the model.
    examples = load_spider(data / "spider", split="train", databases=["flight_1"])
    optimizer = AuPair(TextToSQL(), n=4, max_calls=CALLS, recipe=Recipe(progress=False))
    started = time.perf_counter()
    with dspy.context(lm=lm, callbacks=[prompts]):
        compiled = optimizer.compile(dspy.Predict("question, schema -> sql"), trainset=examples)
    ours = (time.perf_counter() - started) / sum(compiled.summary.calls.values())

    sample = prompts.seen[::EVERY]
    started = time.perf_counter()
    for number, call in enumerate(sample):
        # A number at the very start of the prompt leaves it no prefix to share.
        predictor = dspy.Predict(call["signature"].with_instructions(str(number)))
        predictor(**call["inputs"], demos=call["demos"], lm=lm)
    alone = (time.perf_counter() - started) / len(sample)
    return [
        Row(
            "The embedded 360M model in a SQL compile",
            f"{ours:.2f} s a call",
            f"one call at a time, no shared prefix: {alone:.2f} s",
            f"{alone / ours:.1f}x faster",
            "3x",
            alone / ours >= 3,
        )
    ]
