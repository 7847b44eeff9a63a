"""What a domain declares so that it can be used from files and from the command line."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

GROUP = "aupair.profiles"


def absolute(place: str) -> str:
    """Return a URL as it is, and a path from the root."""
    return place if "://" in place else str(Path(place).expanduser().absolute())


@dataclass(frozen=True, kw_only=True)
class Profile:
    """Set one as a domain's `profile`, or register it under the domain's name in the group `aupair.profiles`.

    Attributes:
        signature: The signature of the program to use when the user brings none.
        inputs: The columns that are inputs; by default the program's. A problem given as plain text is the first.
        labels: The columns that are labels. By default all others are.
        optional: The inputs and labels that a file may lack.
        lists: The columns in which a cell may be a JSON list.
        places: The domain's options, and the inputs, that hold a path or a URL.
        locate: Turns a place into one that means the same in any working folder.
        hide: Takes the password out of a place, before it is saved or shown.
        demo: `module:name` of a function that returns a program, a domain, training examples and held-out ones.
    """

    signature: str | None = None
    inputs: tuple[str, ...] = ()
    labels: tuple[str, ...] | None = None
    optional: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    places: tuple[str, ...] = ("database",)
    locate: Callable[[str], str] = absolute
    hide: Callable[[str], str] = str
    demo: str | None = None

    def with_places(self, values: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
        """Return options or inputs with `change` applied to those that are places."""
        places = {name: value for name, value in values.items() if name in self.places and isinstance(value, str)}
        return {**values, **{name: change(place) for name, place in places.items()}}


def profiles() -> dict[str, Profile]:
    """Return the registered profiles by name."""
    return {point.name: point.load() for point in entry_points(group=GROUP)}


def profile_of(kind: type) -> Profile:
    """Return a domain class's own profile, else the one registered for it or for its nearest base, else a blank one."""
    if isinstance(own := getattr(kind, "profile", None), Profile):
        return own
    domains = entry_points(group="aupair.domains")
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    # Another package's domain is left unloaded: it may be slow to import, or broken.
    registered = {
        domains[point.name].load(): point
        for point in entry_points(group=GROUP)
        if point.name in domains.names and domains[point.name].module.partition(".")[0] in packages
    }
    return next((registered[base].load() for base in kind.__mro__ if base in registered), Profile())
