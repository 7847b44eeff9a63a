"""Puts seeded bugs into a real project, and measures `repair` on them.

    python benchmarks/repair.py REPO FILE TESTS PYTHON [--bugs N] [-n N] [--local]

The project is changed while this runs, so use an unpacked source distribution. The scripted model knows the right
function, and answers with it only if the prompt shows the broken line. Its figures are those of everything but a model.
"""

import argparse
import random
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import dspy

from aupair_domains.code import NothingToFixError, repair
from aupair_domains.code.project.source import FUNCTIONS, Source
from aupair_dspy import AuPairError

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from simulated import model, tagged

SWAPS = {" < ": " <= ", " > ": " >= ", " == ": " != ", " + ": " - ", " - ": " + ", " and ": " or ", " is not ": " is "}


def bugs(text):
    """Yield the function, the broken line and the broken file, for each swap of an operator, in a seeded order."""
    source = Source(text)
    sites = [
        (part, place, old)
        for part in source.parts
        if isinstance(part.node, FUNCTIONS)
        for place in range(part.node.body[min(1, len(part.node.body) - 1)].lineno - 1, part.end)
        for old in SWAPS
        if old in source.lines[place] and not re.search("[#'\"]", source.lines[place])
    ]
    for part, place, old in random.Random(0).sample(sites, len(sites)):
        line = source.lines[place].replace(old, SWAPS[old], 1)
        broken = "".join([*source.lines[:place], line, *source.lines[place + 1 :]])
        yield part.title, textwrap.dedent(source.text(part)), line, broken


def plain_run(options):
    """Return the seconds that one run of the whole suite takes without AuPair, on the broken project."""
    start = time.monotonic()
    subprocess.run([options.python, "-B", "-m", "pytest", "-q"], cwd=options.repo, capture_output=True)
    return time.monotonic() - start


def measure(options, text, title, right, line):
    def reply(call):
        return tagged(call, code=right if line in call.turns[-1] else "pass")

    if options.local:
        from aupair_dspy.local import LocalLM

    lm = LocalLM(cache=False) if options.local else model(reply)
    start = time.monotonic()
    with dspy.context(lm=lm):
        result = repair(options.file, options.tests, repo=options.repo, python=options.python, n=options.n)
    seconds, prompt = time.monotonic() - start, lm.history[0]["messages"][-1]["content"]
    plain = plain_run(options)
    if result.patch:
        subprocess.run(["git", "apply"], input=result.patch.diff, cwd=options.repo, check=True)
    restored = (options.repo / options.file).read_text() == text
    print(
        f"{title}: shown={line in prompt} first={f'first to `{title}`' in prompt} fixed={bool(result.patch)} "
        f"restored={restored} prompt={len(prompt)} calls={result.outcome.calls} seconds={seconds:.1f} "
        f"plain_runs={seconds / plain:.1f}",
        "" if result.patch else [one.verdict.feedback[:60] for one in result.outcome.attempts],
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("repo", type=Path)
    parser.add_argument("file")
    parser.add_argument("tests")
    parser.add_argument("python", type=lambda path: Path(path).absolute())
    parser.add_argument("--bugs", type=int, default=5)
    parser.add_argument("-n", type=int, default=1)
    parser.add_argument("--local", action="store_true", help="Use the embedded model.")
    options = parser.parse_args()
    path, done = options.repo / options.file, 0
    text = path.read_text()
    try:
        for title, right, line, broken in bugs(text):
            path.write_text(broken)
            try:
                measure(options, text, title, right, line)
            except NothingToFixError:
                continue
            except AuPairError as error:
                print(f"{title}: refused: {error}", flush=True)
            if (done := done + 1) == options.bugs:
                break
    finally:
        path.write_text(text)


if __name__ == "__main__":
    main()
