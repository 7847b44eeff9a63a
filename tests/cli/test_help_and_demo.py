"""Run this file as a script to write the help into docs/commands.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from aupair_dspy.cli import main

PAGE = Path(__file__).resolve().parents[2] / "docs" / "commands.md"
HEADING = "## Reference\n"
COMMANDS = main.list_commands(click.Context(main))


def help_of(*command):
    return CliRunner().invoke(main, [*command, "--help"], terminal_width=100).stdout


def reference():
    pages = [(), *((name,) for name in COMMANDS)]
    return "".join(f"\n### `{' '.join(['aupair', *page])}`\n\n```text\n{help_of(*page)}```\n" for page in pages)


def test_the_manual_has_the_real_help():
    assert PAGE.read_text(encoding="utf-8").partition(HEADING)[2] == reference(), f"Run: python {__file__}"


def test_help_loads_nothing_heavy():
    script = f"""
import sys
from aupair_dspy.cli import main
for command in [[], *([name] for name in {COMMANDS})]:
    main([*command, "--help"], standalone_mode=False)
sys.exit(", ".join({{"dspy", "litellm", "numpy", "datasets", "sqlglot", "pydantic"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_shown_in_help_parse_and_no_option_takes_a_key(name):
    command = main.get_command(click.Context(main), name)
    shown = re.findall(rf"^ +aupair {name}\b(.*)$", help_of(name).replace("\\\n", " "), re.M)
    assert shown
    for line in shown:
        command.make_parser(click.Context(command)).parse_args(shlex.split(line))
    assert not [flag for option in command.params for flag in option.opts if "key" in flag]


def test_the_demo_prints_its_pairs_and_what_it_measured(desk):
    from aupair_domains.sql.demo import demo

    _, _, train, held_out = demo()

    def knows_after_any_example(call):
        example = next(example for example in train + held_out if example.question in call.turns[-1])
        return f"<sql>{example.sql if len(call.turns) > 1 else 'SELECT guessed'}</sql>"

    desk.server.reply = knows_after_any_example
    result = desk("demo", *desk.model, "--examples", 12, "--max-calls", 100, "-n", 2)
    assert "guess: SELECT guessed\n    fix:   SELECT" in result.stdout
    assert re.search(r"12 held-out problems\n.*\none call +1 +0\.0%.*\n.*\nAuPair +2 +100\.0%", result.stdout)
    assert "selection" in result.stderr


def test_the_code_demo_reports_a_model_that_solves_nothing(desk):
    desk.server.reply = lambda call: "<code>x = 1</code>"
    found = desk.json("demo", "code", *desk.model, "--examples", 2, "--max-calls", 6, "-n", 2)
    assert (found["evaluation"]["problems"], found["evaluation"]["aupair"]["accuracy"]) == (2, 0)


def test_the_demo_says_what_to_install(desk, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    desk.fails("demo", saying=r"pip install '\.\[local\]'")
    desk.fails("demo", "chess", saying="installed are: code, sql")


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + HEADING + reference(), encoding="utf-8")
