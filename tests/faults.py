"""Runs a compile against a server that misbehaves, kills it at random moments, and runs it again until it ends."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import zlib
from dataclasses import dataclass
from pathlib import Path

from servers import KEY, Fault, Server
from simulated import parse, tagged

HERE = Path(__file__).parent
THREADS = 6
FAULTS = (Fault(429, retry_after=0.05), Fault(500, f"echoing {KEY}"), Fault("hang"), Fault("drop"), Fault("garbage"))


def fickle(call):
    """Depends on nothing but the request, and on all of it, so that any other course gives another portfolio."""
    number, topic = parse(call.turns[-1])
    chance = 0.8 if len(call.turns) > 1 and parse(call.turns[-2])[1] == topic and len(call.turns) == 2 else 0.1
    right = zlib.crc32(repr((call.turns, call.temperature)).encode()) % 1000 < 1000 * chance and number % 5
    return tagged(call, answer=f"{'right' if right else 'wrong'} {number}")


@dataclass
class Ending:
    portfolio: dict
    table: str
    answered: int
    kills: int


def start(server, run_dir):
    command = [sys.executable, HERE / "core" / "faulty_run.py", server.url, run_dir, str(THREADS)]
    environment = {**os.environ, "PYTHONPATH": str(HERE), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def run(run_dir, seed=None, rate=0.03, kills=2):
    """Return how a run ends under the schedule of faults that `seed` gives, or with no seed under none."""
    rng, lock, process = random.Random(seed), threading.Lock(), None
    moments = set() if seed is None else set(rng.sample(range(1, 560), kills))

    def reply(call):
        with lock:
            fault = rng.choice(FAULTS) if seed is not None and rng.random() < rate else None
        if call.number in moments:
            threading.Timer(rng.random() / 100, process.kill).start()
        return fault or fickle(call)

    with Server(reply) as server:
        killed = 0
        while True:
            process = start(server, run_dir)
            table, errors = process.communicate(timeout=300)
            if process.returncode != -signal.SIGKILL:
                break
            killed += 1
    if process.returncode:
        raise RuntimeError(errors)
    portfolio = json.loads((Path(run_dir) / "portfolio.json").read_text())
    del portfolio["summary"]["calls"], portfolio["summary"]["cost"]
    return Ending(portfolio, table, server.answered, killed)
