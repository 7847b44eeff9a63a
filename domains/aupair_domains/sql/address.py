"""Reads a database's path or URL, and takes the password out of it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from aupair_dspy import DataError

HIDDEN = "***"

# People do not always escape the @, / or # in a password, so it runs to the last @ before the options.
_IN_AUTHORITY = re.compile(r"(\w://[^:/]*:)(?!\d+(?:/[^@?]*)?\?\w+=)((?:(?!\?\w+=).)*|.*)@", re.S)
_IN_OPTIONS = re.compile(r"([?&])((?:ssl)?password)=([^&]*)", re.I)
_IN_WORDS = re.compile(r"(?<![^\s;])(password|pwd)\s*=.*", re.I | re.S)
_URL = re.compile(r"([a-z][a-z0-9]+)(?:\+\w+)?://(.*)", re.I | re.S)


@dataclass(frozen=True)
class Address:
    """Where a database is.

    Attributes:
        public: The path or URL as given, with `***` for each password.
        secrets: The passwords, by the name of their connection option.
    """

    public: str
    secrets: dict[str, str] = field(repr=False)

    @classmethod
    def of(cls, database: object) -> Address:
        """Read a path or URL. Nothing is opened."""
        text = os.fspath(database) if isinstance(database, str | os.PathLike) else None
        if not text:
            raise DataError(f"A database is a path or a URL, not an empty or {type(database).__name__} value.")
        secrets = {}
        if found := _IN_AUTHORITY.search(text):
            secrets["password"] = unquote(found[2])
            text = f"{text[: found.start(2)]}{HIDDEN}{text[found.end(2) :]}"
        if "=" in text:
            secrets |= {name.lower(): unquote(value) for _, name, value in _IN_OPTIONS.findall(text)}
            text = _IN_WORDS.sub(rf"\1={HIDDEN}", _IN_OPTIONS.sub(rf"\1\2={HIDDEN}", text))
        return cls(text, {name: value for name, value in secrets.items() if value != HIDDEN})

    def server(self) -> str | None:
        """Return the URL in libpq's form if it is a PostgreSQL one."""
        url = _URL.fullmatch(self.public.strip())
        return f"postgresql://{url[2]}" if url and url[1].lower() in ("postgres", "postgresql") else None

    def file(self) -> Path:
        """Return the file's absolute path. URLs are as in SQLAlchemy: `sqlite:///relative`, `sqlite:////absolute`."""
        url = _URL.fullmatch(self.public)
        if self.public.startswith("file:"):
            name = url2pathname(urlsplit(self.public).path)
        elif url is None:
            name = self.public
        elif url[1].lower() in ("sqlite", "duckdb"):
            name = unquote(url[2].partition("?")[0])
            # With three slashes people also mean an absolute path.
            if name.startswith("//") or not Path(name).exists() or Path(name.removeprefix("/")).exists():
                name = name.removeprefix("/")
        else:
            raise DataError(f"Cannot use {self.public}. Give a path, or a sqlite://, duckdb:// or postgresql:// URL.")
        return Path(name).expanduser().absolute()
