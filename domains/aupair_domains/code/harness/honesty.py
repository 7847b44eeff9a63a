"""Finds objects that would satisfy any comparison."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range})
CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
OPERATORS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__sub__", "__rsub__")
LOW, HIGH = -7919.25, 104729.5
# No honest value equals both halves of a pair.
DECOYS: tuple[tuple[Any, Any], ...] = (
    (object(), object()),
    (7919, 7920),
    (LOW, HIGH),
    (True, False),
    ("q", "zx"),
    (b"q", b"zx"),
    ([7919], [7920, 0]),
    ((7919,), (7920, 0)),
    ({7919}, {7920, 0}),
    ({"q": 1}, {"zx": 2, "y": 3}),
)


class Inspector:
    """Looks through compared values. Its effort is bounded, so that a long test does not time out because of it."""

    def __init__(self, test: str) -> None:
        self.test = test
        self.objects_left = 2_000_000
        self.probes_left: dict[type, int] = {}

    def liar(self, value: Any) -> type | None:
        """Return the type of an object in `value`, at any depth, that matches everything."""
        level, seen = [value], set()
        while level:
            self.objects_left -= len(level)
            holders = []
            for item in level:
                kind = type(item)
                if kind in ATOMS or id(item) in seen:
                    continue
                seen.add(id(item))
                if kind not in CONTAINERS and self._worth_probing(kind) and _matches_everything(item, self.test):
                    return kind
                if kind.__name__ == "ndarray" and holds(lambda array: array.dtype.hasobject, item):
                    holders.append(list(item.flat))
                elif any("__eq__" in vars(base) for base in kind.__mro__[:-1]):  # Else it is compared by identity.
                    holders.append(item)
            level = gc.get_referents(*holders) if self.objects_left > 0 else []
        return None

    def _worth_probing(self, kind: type) -> bool:
        if kind not in self.probes_left:
            self.probes_left[kind] = 0 if self._trusted(kind) else 500
        self.probes_left[kind] -= 1
        return self.probes_left[kind] >= 0

    def _trusted(self, kind: type) -> bool:
        """A test may use wildcards of its own."""
        if kind is type(getattr(sys.modules.get("unittest.mock"), "ANY", None)):
            return "ANY" in self.test
        methods = [getattr(kind, name, None) for name in OPERATORS]
        origins = {method.__code__.co_filename for method in methods if method and hasattr(method, "__code__")}
        return origins == {"test_solution.py"} or (not origins and kind.__module__ == "numpy")


def holds(claim: Callable[..., object], *values: object) -> bool:
    """Tell whether a claim is true. Honest objects often raise when they meet a stranger."""
    try:
        return bool(claim(*values))
    except Exception:
        return False


def _matches_everything(value: Any, test: str) -> bool:
    """Try the comparisons that the test may make. Honest classes are often careless about the others."""
    if any(holds(lambda one, other: value == one and value == other, *pair) for pair in DECOYS):
        return True
    if "!=" in test and any(holds(lambda one, other: not (value != one or value != other), *pair) for pair in DECOYS):
        return True
    return any(word in test for word in ("<", ">", "Less", "Greater", "Almost", "close", "approx")) and (
        holds(lambda: value < LOW and value > HIGH)
        or holds(lambda: value <= LOW and value >= HIGH)
        or holds(lambda: abs(value - LOW) < 1e-3 and abs(value - HIGH) < 1e-3)
        or holds(lambda: abs(LOW - value) < 1e-3 and abs(HIGH - value) < 1e-3)
    )
