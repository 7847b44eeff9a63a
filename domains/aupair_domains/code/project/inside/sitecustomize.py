"""Runs first in each Python process of a test run: points imports at the scratch copy, and starts taking notes."""

from __future__ import annotations

import atexit
import importlib
import os
import site
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from aupair_notes import SPEC, WORK, recorder, watch_unittest  # type: ignore[import-not-found]


def moved(path: str) -> str:
    """Return the copy of a path of the original project or of its installed twin, or the path if it has none."""
    real = os.path.realpath(path)
    for old, new in SPEC["moves"]:
        if (real + os.sep).startswith(old + os.sep) and (copy := Path(f"{WORK}/{new}{real[len(old) :]}")).exists():
            return str(copy)
    return path


class Redirect:
    """Corrects the other finders, which covers editable installs of every make as well as ordinary ones."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if not (spec and spec.has_location and spec.origin) or (copy := moved(spec.origin)) == spec.origin:
            return spec
        folders = spec.submodule_search_locations
        if folders is not None:  # An installed package may hold built files that its source lacks.
            folders = [*map(moved, folders), *(one for one in folders if "-packages" in one)]
        return spec_from_file_location(name, copy, submodule_search_locations=folders)


if sys.platform == "linux":
    with suppress(ImportError):  # An interpreter may be built without ctypes.
        importlib.import_module("aupair_semaphores").install()
if SPEC["unittest"]:
    watch_unittest()
for folder in SPEC["sites"]:
    if folder not in sys.path:
        site.addsitedir(folder)
sys.path[1:1] = [folder for folder in SPEC["first"] if folder not in sys.path]
sys.path[:] = [*map(moved, sys.path), *(str(WORK / folder) for folder in SPEC["last"])]
sys.meta_path.insert(0, Redirect())
recorder.trace()
atexit.register(recorder.close)
