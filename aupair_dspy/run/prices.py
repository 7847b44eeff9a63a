"""What a request can cost."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dspy

from aupair_dspy.errors import SetupError

Prices = Mapping[str, tuple[float, float]]
"""Dollars for a million input tokens and for a million output tokens, by model name."""

FRAMING_TOKENS = 64
"""A bound on the tokens that a chat template adds around each message."""


@dataclass(frozen=True)
class Tariff:
    """A model's prices in dollars a token, and its limits in tokens. What is not known is `None`.

    Attributes:
        usual: The price of an input token and of an output token.
        dearest: The same at the dearest tier that a plain request can land in, such as a very long prompt's.
    """

    usual: tuple[float, float] | None
    dearest: tuple[float, float] | None
    context: int | None
    longest_reply: int | None

    def worst(self, prompt_tokens: float, reply_tokens: float) -> float:
        """Return the most that these tokens can cost."""
        return prompt_tokens * self.dearest[0] + reply_tokens * self.dearest[1] if self.dearest else 0.0


@functools.cache
def _listed(model: str) -> Mapping[str, Any]:
    import litellm  # Takes seconds, so only those who ask about money wait for it.

    # The table alone: litellm's own lookup asks some providers over the network, and prices unknown models at 0.
    table: Mapping[str, Mapping[str, Any]] = litellm.model_cost
    provider, _, name = model.partition("/")
    if model in table:
        return table[model]
    return table[name] if table.get(name, {}).get("litellm_provider", "").startswith(provider) else {}


def tariff(lm: dspy.BaseLM, prices: Prices) -> Tariff:
    """Return the tariff of `lm`, with the user's price if there is one, else litellm's."""
    listed = _listed(lm.model)
    usual = dearest = None
    if lm.model in prices:
        usual = dearest = (prices[lm.model][0] / 1e6, prices[lm.model][1] / 1e6)
    elif "input_cost_per_token" in listed and "output_cost_per_token" in listed:
        usual = (listed["input_cost_per_token"], listed["output_cost_per_token"])
        dearest = (
            _dearest(listed, "input_cost_per_token", "cache_creation_input_token_cost"),
            _dearest(listed, "output_cost_per_token", "output_cost_per_reasoning_token"),
        )
    reply = lm.kwargs.get("max_tokens") or lm.kwargs.get("max_completion_tokens") or listed.get("max_output_tokens")
    return Tariff(usual, dearest, listed.get("max_input_tokens"), reply)


def _dearest(listed: Mapping[str, Any], *prefixes: str) -> float:
    return float(max(rate for name, rate in listed.items() if name.startswith(prefixes) and "priority" not in name))


def bounded_tariff(lm: dspy.BaseLM, prices: Prices) -> Tariff:
    """Return the tariff of `lm`, which must be enough to bound the cost of a request.

    Raises:
        SetupError: The model has no known price, or nothing limits the length of a reply that costs money.
    """
    found = tariff(lm, prices)
    if found.dearest is None:
        raise SetupError(
            f"max_cost needs a price, and litellm knows none for {lm.model!r}. Give it in dollars a million input "
            f"and output tokens: recipe=Recipe(prices={{{lm.model!r}: (0.5, 1.5)}})."
        )
    if found.longest_reply is None and found.dearest[1] > 0:
        raise SetupError(
            f"max_cost needs to know how long a reply of {lm.model!r} can be. Set dspy.LM(..., max_tokens=2000)."
        )
    return found
