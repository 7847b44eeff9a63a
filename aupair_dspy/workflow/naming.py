"""Turns the names in a blueprint into a program, a domain and functions."""

from __future__ import annotations

import inspect
import pkgutil
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy.domain import Domain
from aupair_dspy.errors import AuPairError, SetupError


def imported(name: str) -> Any:
    """Return what `module:name` stands for. The working folder is searched first, as by `python -m`."""
    module, colon, attribute = name.partition(":")
    if not colon:
        raise SetupError(f"{name!r} names nothing. Write module:name, such as my_task:program for my_task.py.")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    try:
        return pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.').lstrip('.')}:{attribute}")
    except AuPairError:
        raise
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        remedy = f"See line {frames[-1].lineno} of {frames[-1].filename}." if frames else f"Looked in {folder}."
        raise SetupError(f"{name} cannot be loaded ({type(error).__name__}: {error}). {remedy}") from error


def program_named(name: str) -> dspy.Module:
    """Return a predictor for a signature, or the module that is, or is made by, `module:name`."""
    if "->" in name:
        try:
            return dspy.Predict(name)
        except (ValueError, SyntaxError) as error:
            raise SetupError(f"{name!r} is no signature ({error}). Write it as 'question -> answer'.") from error
    found = imported(name)
    if isinstance(found, dspy.SignatureMeta):
        found = dspy.Predict(found)
    elif inspect.isclass(found) or inspect.isfunction(found):
        found = _made(found, name, {})
    if not isinstance(found, dspy.Module):
        raise SetupError(f"{name} is not a program. Name a dspy.Module, its class, or a function that returns one.")
    return found


def judge_from(found: Any, name: str, options: Mapping[str, Any]) -> Any:
    """Return the domain or the metric that `found` is, or that it makes from the options if it is a class."""
    if inspect.isclass(found):
        found = _made(found, name, options)
    elif options:
        raise SetupError(f"{name} is not a class, so it takes no option {min(options)!r}. Leave that out.")
    if not isinstance(found, Domain) and not callable(found):
        raise SetupError(f"{name} cannot judge answers. Name a Domain, or a function metric(example, prediction).")
    return found


def _made(maker: Any, name: str, options: Mapping[str, Any]) -> Any:
    signature = inspect.signature(maker.__init__ if inspect.isclass(maker) else maker)
    parameters = list(signature.parameters.values())[inspect.isclass(maker) :]
    if getattr(maker, "__init__", None) is object.__init__:
        parameters = []
    try:
        signature.replace(parameters=parameters).bind(**options)
    except TypeError as error:
        taken = ", ".join(parameter.name for parameter in parameters) or "none"
        raise SetupError(f"{name} cannot be made: {error}. Its options are: {taken}.") from None
    return maker(**options)
