"""What the commands say on standard error: progress, warnings, and expected failures without a traceback."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from aupair_dspy.errors import AuPairError

INTERRUPTED = 130

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.I)
_SHORTEST_SECRET = 8
"""Shorter values, such as the 1 of a switch, would blot out ordinary words and numbers."""


def inert(text: str) -> str:
    """Return text in which whatever would steer a terminal is spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def worded(text: str) -> str:
    """Return a message of the library or a provider as it is fit to show: a provider may quote the key it was sent."""
    secrets = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return inert(text)


def say(text: object) -> None:
    """Tell the user how the work is going."""
    click.echo(worded(str(text)), err=True)


def is_expected(error: BaseException) -> bool:
    """Whether the error is one that a user can act on, and not a fault in a program."""
    dspy = sys.modules.get("dspy")  # If it is not loaded, it has raised nothing.
    return isinstance(error, AuPairError | OSError) or (dspy is not None and isinstance(error, dspy.DSPyError))


def describe(error: BaseException) -> str:
    """Return an error's message with its notes."""
    return worded("\n".join([str(error) or type(error).__name__, *getattr(error, "__notes__", ())]))


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"aupair: {record.getMessage()}")


@contextmanager
def explained() -> Iterator[None]:
    """Show the library's warnings, and end an expected failure or Ctrl-C with one message and a non-zero status."""
    handler, loggers = _Log(), [logging.getLogger(name) for name in ("aupair_dspy", "aupair_domains")]
    for logger in loggers:
        logger.addHandler(handler)
    logging.getLogger("aupair_dspy.local").setLevel(logging.INFO)  # It tells of a download.
    try:
        yield
    except KeyboardInterrupt as error:
        if not hasattr(error, "__notes__"):  # A run that was under way has said how to go on.
            say("aupair: Stopped.")
        raise click.exceptions.Exit(INTERRUPTED) from None
    except BrokenPipeError:
        raise  # Click ends quietly when a reader such as `head` has had enough.
    except Exception as error:
        if not is_expected(error):
            raise
        raise click.ClickException(describe(error)) from None
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
