"""The `aupair` command. Help must be quick, so commands import DSPy and the library only once they run."""

from __future__ import annotations

import gc
import pkgutil
from importlib.metadata import entry_points
from typing import Any

import click

from aupair_dspy.cli.messages import explained

_OWN = ("demo", "estimate", "compile", "run", "eval", "report")
_PLUGINS = "aupair.commands"


class _Commands(click.Group):
    """Our commands, then those that packages register in the entry point group `aupair.commands`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(dict.fromkeys([*_OWN, *sorted(entry_points(group=_PLUGINS).names)]))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _OWN:
            own: click.Command = pkgutil.resolve_name(f"{__name__}.{cmd_name}:command")
            return own
        return next((point.load() for point in entry_points(group=_PLUGINS, name=cmd_name)), None)

    def invoke(self, ctx: click.Context) -> Any:
        # Importing DSPy and litellm makes very many lasting objects, which are not worth searching again and again.
        gc.set_threshold(50_000)
        with explained():
            return super().invoke(ctx)


@click.group("aupair", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aupair-dspy")
def main() -> None:
    """Find a few worked examples that help a model on different problems, try each, and keep the best answer.

    \b
      aupair demo
      aupair compile sql questions.csv --database shop.db \\
          --model openai/gpt-4o-mini --max-cost 2 --out runs/shop
      aupair run runs/shop "Which city has the most customers?"

    Keys come from the environment, such as OPENAI_API_KEY or ANTHROPIC_API_KEY.
    """
