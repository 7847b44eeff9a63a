"""The code that runs inside the sandbox, beside the answer.

It travels as the source of `python -c`, so a sandbox needs nothing installed but Python, and pytest for pytest source.
"""

import re
from functools import cache
from importlib.resources import files

TRIAL = "PID = getpid()\nconclude(read('spec', 0, SECRET_BYTES), Trial().attempt(run))"


@cache
def source(runner: str) -> tuple[str, str]:
    """Return the source that runs one test with `blocks`, `pytests` or `script`, and its prelude of definitions."""
    names, start = ([runner], "run()") if runner == "script" else (["honesty", "trial", runner], TRIAL)
    joined = "".join((files(__name__) / f"{name}.py").read_text("utf-8") for name in names)
    joined = re.sub(r"(?m)^from (\.\w+|__future__) import .*$", "", joined)
    # Functions keep the builtins that they were defined with, so these are out of an answer's reach.
    prelude = f"from __future__ import annotations\nimport builtins\n__builtins__ = dict(vars(builtins))\n{joined}"
    return prelude + start, prelude
