"""Code repair: Python programs, judged by tests in a sandbox."""

from typing import TYPE_CHECKING

from aupair_dspy import lazy

if TYPE_CHECKING:
    from .domain import CodeRepair
    from .loaders import load_codecontests, load_humaneval, load_humanevalfix, load_mbpp
    from .project.bug import NothingToFixError
    from .project.fixing import RepairResult, repair
    from .project.patch import Patch
    from .sandbox import Job, Limits, LocalSandbox, Result, Sandbox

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


__getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
