"""Code repair: Python programs, judged by tests in a sandbox."""

from .domain import CodeRepair
from .sandbox import Job, Limits, LocalSandbox, Result, Sandbox

__all__ = ["CodeRepair", "Job", "Limits", "LocalSandbox", "Result", "Sandbox"]
