"""Runs the answer as a script."""

import atexit
import builtins
import gc
import random
import sys
from contextlib import suppress
from io import BytesIO, StringIO
from os import _exit
from types import ModuleType

INDIRECT = ("gc", "ctypes", "cffi", "weakref")  # Ways to leave work for the end that cannot be seen from here.


def run() -> None:
    """Run the script. Shutting down takes longer than most scripts, so it is skipped where it would have no effect."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = sys.argv[0] = "solution.py"
    vars(module)["__builtins__"] = builtins
    with open("solution.py", "rb", buffering=0) as file:  # noqa: PTH123
        source = file.read().decode()
    del file
    random.seed(0)
    try:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    except SystemExit as ending:
        if ending.code is not None and (type(ending.code) is not int or ending.code):
            raise
    source = source.replace("gcd", "")
    with suppress(Exception):
        if not any(word in source for word in INDIRECT) and _nothing_left():
            sys.stdout.flush()
            sys.stderr.flush()
            _exit(0)


def _nothing_left() -> bool:
    """Tell whether there is no thread, exit handler, other stream or finalizer. Inherited objects are not listed."""
    if "threading" in sys.modules or atexit._ncallbacks():
        return False
    if sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__:
        return False
    return not any(hasattr(kind, "__del__") for kind in set(map(type, gc.get_objects())) - {BytesIO, StringIO})
