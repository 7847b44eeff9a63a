"""A model described by plain settings, so that it can be typed on a command line and saved without its key."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from aupair_dspy.errors import SetupError

if TYPE_CHECKING:
    import dspy

    from aupair_dspy.run.prices import Prices

LONGEST_REPLY, LONGEST_REASONED_REPLY = 4096, 16000
"""Tokens. A cap on money reserves each call's longest reply, and a model's own limit can be worth a dollar a call."""

CREDENTIALS = re.compile(r"://[^/:\s]*:(?!\*\*\*@|\d+/)\S*@|[?&;][\w-]*(key|token|secret|password)=(?!\*\*\*)", re.I)
"""Finds a password or a key in a URL."""


@dataclass(frozen=True)
class Model:
    """Which model to call, and how. Its key comes from the environment.

    Attributes:
        name: A litellm name such as `openai/gpt-4o-mini`; or `local`, `local/135M` and so on for the embedded model.
        api_base: The address of the server, if it is not the provider's own.
        max_tokens: The most tokens in a reply. By default a model that litellm lists gets up to `LONGEST_REPLY`.
        temperature: For first attempts; by default the provider's.
        price: Dollars for a million input tokens and for a million output tokens, in place of litellm's.
    """

    name: str | None = None
    api_base: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    price: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if CREDENTIALS.search(self.api_base or ""):
            raise SetupError("The model's address holds a key or a password. Put that in the environment instead.")

    @property
    def is_local(self) -> bool:
        """Whether this is the embedded model."""
        return (self.name or "").partition("/")[0] == "local"

    def located(self) -> Model:
        """Return the same model, named so that it is found from any working folder."""
        from aupair_dspy.local.weights import full_name

        size = (self.name or "").partition("/")[2]
        return replace(self, name=f"local/{full_name(size)}") if self.is_local and size else self

    def overridden(self, given: Model) -> Model:
        """Return this model with the settings that are given. Another model inherits none, least of all the address."""
        if given.name is not None and given.located().name != self.name:
            return given.located()
        return replace(self, **{name: value for name, value in vars(given.located()).items() if value is not None})

    def lm(self) -> dspy.LM:
        """Return the model. No request is sent.

        Raises:
            SetupError: It has no name, or is the embedded model and that cannot be had.
        """
        if not self.name:
            raise SetupError("No model is named. Give one, such as --model openai/gpt-4o-mini, or --model local.")
        given = {"max_tokens": self.max_tokens, "temperature": self.temperature, "api_base": self.api_base}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return self._local(self.name.partition("/")[2], options) if self.is_local else self._hosted(self.name, options)

    def prices(self, lm: dspy.LM) -> Prices:
        """Return `Recipe.prices` for what `lm()` returned. The embedded model is free."""
        price = self.price or ((0.0, 0.0) if self.is_local else None)
        return {} if price is None else {lm.model: price}

    def _local(self, size: str, options: dict[str, Any]) -> dspy.LM:
        from aupair_dspy.local import LocalLM

        if self.api_base:
            raise SetupError("The embedded model has no server. For one of your own, name the model hosted_vllm/NAME.")
        return LocalLM(size, **options) if size else LocalLM(**options)

    def _hosted(self, name: str, options: dict[str, Any]) -> dspy.LM:
        import dspy

        from aupair_dspy.run.prices import tariff

        if self.api_base and name.startswith("openai/"):
            options["model_type"] = "chat"  # Servers that imitate OpenAI seldom have its newer Responses API.
        lm = dspy.LM(name, engine="litellm", **options)
        if self.max_tokens is None and (own := tariff(lm, {}).longest_reply):
            longest = LONGEST_REASONED_REPLY if "max_completion_tokens" in lm.kwargs else LONGEST_REPLY
            return dspy.LM(name, engine="litellm", max_tokens=min(own, longest), **options)
        return lm
