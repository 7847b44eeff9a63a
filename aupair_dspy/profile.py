"""What a domain declares so that it can be used from files and from the command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

GROUP = "aupair.profiles"


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Register one under the domain's name in the entry point group `aupair.profiles`, or set it as `Domain.profile`.

    Attributes:
        signature: The signature of the program to use when the user brings none.
        inputs: The columns that are inputs. A problem typed on the command line is the first.
        labels: The columns that are labels. By default all others are.
        optional: The inputs and labels that a file may lack.
        lists: The columns in which a cell may be a JSON list.
        places: The domain's options, and the inputs, that hold a path or a URL.
        locate: Turns such a value into one that means the same in any working folder, and holds no password.
        demo: `module:name` of a function that returns a program, a domain, training examples and held-out ones.
    """

    signature: str | None = None
    inputs: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None
    optional: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    locate: Callable[[str], str] | None = None
    demo: str | None = None


def profiles() -> dict[str, Profile]:
    """Return the registered profiles by name."""
    return {point.name: point.load() for point in entry_points(group=GROUP)}
