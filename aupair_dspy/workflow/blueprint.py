"""A program, its judge and its model, described by names that can be typed and saved."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dspy

from aupair_dspy.domain import Domain
from aupair_dspy.errors import SetupError
from aupair_dspy.metric import domain_from, find_domain
from aupair_dspy.model import CREDENTIALS, Model
from aupair_dspy.plain import as_text
from aupair_dspy.profile import profile_of
from aupair_dspy.run.prices import Prices
from aupair_dspy.workflow.naming import imported, judge_from, program_named
from aupair_dspy.workflow.reader import Reader

_SECRET_OPTION = re.compile("(^|_)(api_?key|token|secret|password)$", re.I)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that it takes to build the same program and judge again. `module:name` is imported, which runs its code.

    Attributes:
        domain: A registered domain, or `module:name` of a domain, its class or a DSPy metric.
        options: The arguments of the domain's class.
        program: A signature, or `module:name` of a module, its class, a function that returns one or a signature
            class. By default it is the signature in the domain's profile.
        verifier: With a metric, `module:name` of a reward function as in `dspy.BestOfN`.
        model: The model. It may go unnamed if the program brings its own.
        inputs: Columns that are inputs, besides those that the profile or the program names.
        columns: The file's name for each field that it calls something else.
        folder: The folder to which modules and paths are relative.
    """

    domain: str
    options: Mapping[str, Any] = field(default_factory=dict)
    program: str | None = None
    verifier: str | None = None
    model: Model = field(default_factory=Model)
    inputs: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd)

    def at_home(self) -> contextlib.AbstractContextManager[None]:
        """Work in `folder` for a while, if it is still there. This affects the whole process."""
        return contextlib.chdir(self.folder if self.folder.is_dir() else Path.cwd())


class Workbench:
    """What a blueprint describes, built. No request is sent.

    Args:
        options: Options of the domain to use in place of the blueprint's, with paths relative to the working folder.

    Attributes:
        blueprint: The blueprint as it is fit to save: with absolute paths and no password.
        reader: Reads files of examples and problems for this program and domain.
        prices: What to pass as `Recipe.prices`.

    Raises:
        SetupError: A name, an option or the model cannot be used.
    """

    def __init__(self, blueprint: Blueprint, options: Mapping[str, Any] | None = None) -> None:
        name = blueprint.domain
        with blueprint.at_home():
            found = imported(name) if ":" in name else find_domain(name)
            self._profile = profile_of(found if inspect.isclass(found) else type(found))
            chosen = self._located(blueprint.options)
        chosen |= self._located(options or {})
        program = blueprint.program or self._profile.signature
        if program is None:
            raise SetupError(f"{name} comes with no program. Give one: --program 'question -> answer' or module:name.")
        with blueprint.at_home():
            model = blueprint.model.located()
            self.blueprint = replace(blueprint, options=self._hidden(chosen), program=program, model=model)
            judge, verifier = judge_from(found, name, chosen), blueprint.verifier and imported(blueprint.verifier)
            self.program = program_named(program)
        domain, metric = (judge, None) if isinstance(judge, Domain) else (None, judge)
        self.domain = domain_from(domain, metric, verifier or None, 1.0)
        self.reader = Reader(self.program, self._profile, blueprint.inputs, blueprint.columns)
        self.lm = self._model(model)
        self.prices: Prices = model.prices(self.lm) if self.lm else {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the model, and work in the blueprint's folder, where the user's code expects its files."""
        with self.blueprint.at_home(), dspy.context(lm=self.lm):
            yield

    def _model(self, model: Model) -> Any:
        pinned = all(predictor.lm for predictor in self.program.predictors())
        if model == Model() and (pinned or dspy.settings.lm):
            return dspy.settings.lm
        if model.name and pinned and self.program.predictors():
            raise SetupError(f"The program sets its own model, so {model.name} would go unused. Remove one of the two.")
        return model.lm()

    def _located(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return self._profile.with_places(options, self._profile.locate)

    def _hidden(self, options: Mapping[str, Any]) -> dict[str, Any]:
        hidden = self._profile.with_places(options, self._profile.hide)
        for name, value in hidden.items():
            if _SECRET_OPTION.search(name) or CREDENTIALS.search(as_text(value)):
                raise SetupError(
                    f"The option {name!r} holds a secret, and options are saved with the run. "
                    "Have the domain read it from the environment."
                )
        return hidden
