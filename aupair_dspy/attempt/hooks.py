"""A copy of a program whose predictors take each attempt's changes from the context, so that threads can share it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import dspy

from aupair_dspy.errors import SetupError
from aupair_dspy.run.gate import gated

Hook = Callable[["Hooked", dict[str, Any]], dict[str, Any]]
"""Rewrites the arguments of a predictor's call."""


class Owner:
    """Something that has hooked a copy of a program."""

    owner: str


class Hooked(dspy.Predict):
    """A predictor of our copy. Its `slot` finds the hook, also from further copies that the program makes."""

    slot: tuple[str, str]

    def _hooked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        hook = (dspy.settings.get("aupair_hooks") or {}).get(self.slot[0])
        if hook is None:
            return kwargs
        return hook(self, {**kwargs, "lm": gated(kwargs.get("lm", self.lm) or dspy.settings.lm)})  # type: ignore[no-any-return]

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        """Leave out a pinned model: its state can hold headers and addresses."""
        twin = copy.copy(self)
        twin.lm = None
        state: dict[str, Any] = super(Hooked, twin).dump_state(json_mode)  # type: ignore[no-untyped-call]
        return state

    def load_state(self, state: dict[str, Any], *, allow_unsafe_lm_state: bool = False) -> dspy.Predict:
        """Keep the model that is pinned now, and take nothing from the file but prompts."""
        lm = self.lm
        prompts = {name: state[name] for name in ("signature", "demos", "fields") if name in state}
        super().load_state({**prompts, "lm": None})
        self.lm = lm
        return self

    def forward(self, **kwargs: Any) -> Any:
        """Run the predictor with the current attempt's changes."""
        return super().forward(**self._hooked(kwargs))  # type: ignore[no-untyped-call]

    async def aforward(self, **kwargs: Any) -> Any:
        """Run the predictor with the current attempt's changes."""
        return await super().aforward(**self._hooked(kwargs))  # type: ignore[no-untyped-call]


@functools.cache
def _hooked_class(base: type) -> type:
    # After the user's class in the method order, so that the hook sees what their `forward` passes on.
    return Hooked if base is dspy.Predict else type(base.__name__, (base, Hooked), {"unhooked": base})


def copied(program: dspy.Module) -> dspy.Module:
    """Copy a program with its callbacks, sharing its models, and with every predictor visible."""
    originals: dict[str, Any] = dict(program.named_sub_modules())
    models = {id(module.lm): module.lm for module in originals.values() if getattr(module, "lm", None) is not None}
    try:
        twin: dspy.Module = copy.deepcopy(program, dict(models))
    except (TypeError, copy.Error, RuntimeError):  # It holds a lock, a connection or the like; DSPy shares those.
        twin = program.deepcopy()
    modules: dict[str, Any] = dict(twin.named_sub_modules())
    for name, module in modules.items():
        if module is originals[name]:
            raise SetupError(
                f"The program's {name} cannot be copied, because it shares a list or dict with something that cannot. "
                "Make it an attribute of its own."
            )
        module._compiled, module.history = False, []
        module.callbacks = list(getattr(originals[name], "callbacks", []))
        if isinstance(module, dspy.Predict):
            module.lm = originals[name].lm
    return twin


def hook(program: dspy.Module, owner: str) -> None:
    """Make a copy's predictors answer to the hooks of `owner`. Those of a portfolio inside it keep their own."""
    inner = [value for _, module in program.named_sub_modules() for value in vars(module).values()]
    taken = {value.owner for value in inner if isinstance(value, Owner)}
    for name, predictor in program.named_predictors():
        if not isinstance(predictor, Hooked):
            predictor.__class__ = _hooked_class(predictor.__class__)
        elif predictor.slot[0] in taken:
            continue
        predictor.slot = (owner, name)


def unhook(program: dspy.Module, owner: str) -> None:
    """Give a copy's predictors their own classes back."""
    for predictor in program.predictors():
        if predictor.slot[0] == owner:
            predictor.__class__ = getattr(predictor, "unhooked", dspy.Predict)
            del predictor.slot
