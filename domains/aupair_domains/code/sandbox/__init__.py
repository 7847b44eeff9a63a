"""Running untrusted programs: the interface, and the sandbox that is used by default."""

from .interface import Job, Limits, Result, Sandbox
from .local import LocalSandbox

__all__ = ["Job", "Limits", "LocalSandbox", "Result", "Sandbox"]
