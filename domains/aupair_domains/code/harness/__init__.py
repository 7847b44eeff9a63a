"""The code that runs inside the sandbox, beside the answer.

It travels as the source of `python -c`, so a sandbox needs nothing installed but Python, and pytest for pytest source.
"""

import re
from functools import cache
from importlib.resources import files

START = "PID = getpid()\nconclude(take('secret'), Trial().attempt(run))"


@cache
def prelude(runner: str) -> str:
    """Return the definitions for running one test with `blocks` or `pytests`, as one source. `START` follows them."""
    source = "".join((files(__name__) / f"{name}.py").read_text("utf-8") for name in ("honesty", "trial", runner))
    source = re.sub(r"(?m)^from (\.\w+|__future__) import .*$", "", source)
    # Functions keep the builtins that they were defined with, so these are out of an answer's reach.
    return f"from __future__ import annotations\nimport builtins\n__builtins__ = dict(vars(builtins))\n{source}"
