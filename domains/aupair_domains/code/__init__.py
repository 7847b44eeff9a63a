"""Code repair: Python programs, judged by tests in a sandbox."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .domain import CodeRepair
    from .loaders import load_codecontests, load_humaneval, load_humanevalfix, load_mbpp
    from .project.bug import NothingToFixError
    from .project.fixing import RepairResult, repair
    from .project.patch import Patch
    from .sandbox import Job, Limits, LocalSandbox, Result, Sandbox

# Loaded on first use, so that the command's help is instant.
_HOMES = {
    "domain": "CodeRepair",
    "loaders": "load_codecontests load_humaneval load_humanevalfix load_mbpp",
    "project.bug": "NothingToFixError",
    "project.fixing": "RepairResult repair",
    "project.patch": "Patch",
    "sandbox": "Job Limits LocalSandbox Result Sandbox",
}

__all__ = [
    "CodeRepair",
    "Job",
    "Limits",
    "LocalSandbox",
    "NothingToFixError",
    "Patch",
    "RepairResult",
    "Result",
    "Sandbox",
    "load_codecontests",
    "load_humaneval",
    "load_humanevalfix",
    "load_mbpp",
    "repair",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
