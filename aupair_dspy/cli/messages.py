"""What the commands say on standard error: progress, warnings, and expected failures without a traceback."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click

from aupair_dspy.errors import AuPairError

INTERRUPTED = 130

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRET_NAME = re.compile("(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|CREDENTIALS)$", re.I)
_SHORTEST_SECRET = 8
"""Shorter values, such as the 1 of a switch, would blot out ordinary words and numbers."""

# The library's remedies are in Python. These put them in the commands' words.
_REMEDIES = {
    r"passing recipe=Recipe\(skip_bad_examples=True\)": "adding --skip-bad",
    r"recipe=Recipe\(prices=.*\}\)": "--price 0.5,1.5",
    r"Recipe\(prices=\.\.\.\)": "--price IN,OUT",
    r"dspy\.LM\(\.\.\., max_tokens=(\d+)\)": r"--max-tokens \1",
    r"columns=\{'(\w+)': '<column>'\}": r"--column \1=COLUMN",
    r"\bcolumns= names": "--column names",
    r"\bis not in inputs= or labels=": "is no input or label",
    r"\b(encoding|recipe)='([\w-]+)'": r"--\1 \2",
    r"\b(split|predictor)=(\.\.\.)?(?=[ ,]|$)": r"--\1",
    r"compile\(pairs=\.\.\.\)": "--pairs",
    r"TextToSQL\(database=\.\.\.\)": "--database",
    r"list it in with_inputs\(\.\.\.\) if this is an example": "name its column with --input-column",
    r"\banother run_dir\b": "another --out",
    r" With run_dir=\.\.\., a run goes on from where it stopped\.": "",
    r"\b(Raise|raising) max_calls or max_cost": r"\1 --max-calls or --max-cost",
    r"\bmax_cost(?= needs | for a bound)": "--max-cost",
    r"^hold_out(?= must)|(?<=Lower )hold_out": "--hold-out",
    r"^verifier= takes a function, .*": "--verifier names a function, and goes with a metric but not with a domain.",
}
_TOLD_ONCE = ("aupair_dspy.checks", "dspy.clients.lm")
"""Loggers that would repeat themselves, for each part of the examples or for each reply that was cut short."""


def inert(text: str) -> str:
    """Return text in which whatever would steer a terminal is spelled out, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def worded(text: str) -> str:
    """Return a message of the library or a provider as it is fit to show: a provider may quote the key it was sent."""
    secrets = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    for python, option in _REMEDIES.items():
        text = re.sub(python, option, text)
    return inert(re.sub(r"\b(?:trainset|examples)\[(\d+)\]", lambda found: f"example {int(found[1]) + 1}", text))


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


class _Once(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._told: set[tuple[str, int]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        new = (record.pathname, record.lineno) not in self._told
        self._told.add((record.pathname, record.lineno))
        return new


@contextmanager
def _logs_shown() -> Iterator[None]:
    handler, once = _Log(), _Once()
    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("aupair_dspy", "aupair_domains")):
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
        for logger in map(logging.getLogger, _TOLD_ONCE):
            logger.addFilter(once)
            undo.callback(logger.removeFilter, once)
        logging.getLogger("aupair_dspy.local").setLevel(logging.INFO)  # It tells of a download.
        yield


@contextmanager
def explained() -> Iterator[None]:
    """Show the library's warnings, and end an expected failure or Ctrl-C with one message and a non-zero status."""
    try:
        with _logs_shown():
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
