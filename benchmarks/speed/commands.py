"""The command line from start to exit, against a DSPy script that sends as many requests to the same local server."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aupair_domains.sql import load_spider
from benchmarks.speed.row import Row

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from servers import KEY, Call, Server

MODEL = "hosted_vllm/tiny"
SCRIPT = f"""
import sys, dspy
dspy.configure(lm=dspy.LM({MODEL!r}, api_base=sys.argv[1], engine="litellm"))
questions = [dspy.Example(question=str(k)).with_inputs("question") for k in range(int(sys.argv[2]))]
dspy.Predict("question -> sql").batch(questions, num_threads=16, disable_progress_bar=True)
"""


def reply(call: Call) -> str:
    """Give one of three queries after 100 ms."""
    time.sleep(0.1)
    return f"<sql>SELECT {call.number % 3}</sql>"


def timed(server: Server, *command: object) -> tuple[float, int]:
    """Return the seconds and the requests that a command takes, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"DSPY_CACHEDIR": cache, "HOSTED_VLLM_API_KEY": KEY}
        calls, started = len(server.calls), time.perf_counter()
        subprocess.run(list(map(str, command)), env=settings, check=True, capture_output=True)
        return time.perf_counter() - started, len(server.calls) - calls


def measure(data: Path) -> list[Row]:
    """Compile on Spider's `flight_1`, then answer one question and all of them."""
    examples, rows = load_spider(data / "spider", split="train", databases=["flight_1"]), []
    with tempfile.TemporaryDirectory() as folder, Server(reply) as server:
        file, run, address = Path(folder, "questions.csv"), Path(folder, "run"), f"{server.url}/v1"
        with file.open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows([("question", "sql"), *((e.question, e.sql) for e in examples)])
        options = ["--database", examples[0].database, "--model", MODEL, "--api-base", address, "--max-calls", 1000]
        commands = {
            "`aupair compile sql`, with its evaluation and report": ["compile", "sql", file, *options, "--out", run],
            "`aupair run` on one question": ["run", run, examples[0].question],
            f"`aupair run` on {len(examples)} questions": ["run", run, "--file", file],
        }
        timed(server, sys.executable, "-c", SCRIPT, address, 1)  # So that neither side reads its modules from disk.
        for work, arguments in commands.items():
            ours, calls = timed(server, Path(sys.executable).with_name("aupair"), *arguments)
            peer, _ = timed(server, sys.executable, "-c", SCRIPT, address, calls)
            script = f"a DSPy script that only sends them, on 16 threads: {peer:.1f} s"
            title = f"{work}, {calls} calls of 100 ms"
            rows.append(Row(title, f"{ours:.1f} s", script, f"{ours / peer:.2f}x its time", "none", None))
    return rows
