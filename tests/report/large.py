"""A made-up run of any size, in the real format. As a script it measures the report on one:

python tests/report/large.py 5000 50000
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from aupair_dspy import Afresh, Pair
from aupair_dspy.evaluation import Evaluation, Result
from aupair_dspy.plain import plain
from aupair_dspy.plan import Plan
from aupair_dspy.run import journal
from aupair_dspy.run.account import Usage
from aupair_dspy.summary import Step, Summary

N = 8
USAGE = vars(Usage(1, 0.001, 1, 0.001, 0, 900, 300))
MEASURE = """
import re, sys, time
start = time.perf_counter()
from aupair_dspy.report import Report
size = Report(sys.argv[1]).save().stat().st_size
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
took = f"{time.perf_counter() - start:.1f} s ({time.process_time():.1f} s of CPU)"
print(f"{size / 1e6:.1f} MB page, {took}, {peak >> 10} MB of memory")
"""


def code(draw):
    return "\n".join(f"    total_{line} = values[{draw.randrange(99)}] < limit & mask" for line in range(30))


def call(record, number, phase, problem, move, score, text):
    record.append("sent", number, worst=0.01, phase=phase)
    record.append("ended", number, cost=0.001, cached=False, unsure=False, key=str(number), reply=text, usage=USAGE)
    verdict = {"score": score, "feedback": text[:300], "accepted": score == 1, "vote": None}
    record.append("verdict", f"v{number}", verdict=verdict, score=score, feedback=text[-300:], usage={}, scoring={})
    made = {"phase": phase, "problem": problem, "move": move.id, "take": 0, "usage": USAGE, "dropped": 0}
    record.append("attempt", f"a{number}", **made, answer={"code": text}, verdict=f"v{number}")
    return {"move": str(move), "answer": {"code": text}, "verdict": verdict, "score": score}


def write(folder, calls, *, text=code, finished=True):
    """Write a compile of `calls` calls. If it is `finished`, add a mostly failing evaluation of a fifth as many."""
    draw, size = random.Random(0), calls // 20
    texts = {f"p{place}": f"Problem {place}\n{text(draw)}" for place in range(size)}
    same = {"inputs": {}, "feedback": text(draw), "scores": (0.0, 1.0), "origin": "label"}
    pairs = [
        Pair(key=key, text=texts[key], guess={"code": text(draw)}, fix={"code": text(draw)}, **same)
        for key in list(texts)[: calls // 40]
    ]
    moves = [Afresh(tuple(pairs[8 * place : 8 * place + 8])) for place in range(N)] + [Afresh((p,)) for p in pairs]
    with journal.opened(folder / "journal.jsonl", {"model": "made/up"}) as record:
        record.append("problems", 0, state={key: found[:600] for key, found in texts.items()})
        record.append("stage", 0, max_calls=calls, max_cost=None)
        record.append("mined", 0, state=Plan(candidates=pairs).dump_state())
        cells = []
        for number in range(calls):
            row, column = number // size if number < N * size else draw.randrange(N, len(moves)), number % size
            cells.append((row, column, draw.choice([0.0, 0.0, 0.5, float(column % 2)])))
            call(record, number, "selection", f"p{column}", moves[row], cells[-1][2], text(draw))
        if not finished:
            return
        rows = [{"id": move.id, "title": str(move)} for move in moves]
        columns = [{"id": key, "title": found[:60]} for key, found in texts.items()]
        record.append("matrix", 0, state={"moves": rows, "problems": columns, "cells": cells, "chosen": N})
        record.append("finished", 0)
    steps = tuple(Step(str(move), 0.1, tuple(c["title"] for c in columns[::N]), 0.5) for move in moves[:N])
    plan = Plan(moves[:N], N, candidates=pairs, summary=Summary(steps, size, calls={"selection": calls}))
    (folder / "portfolio.json").write_text(json.dumps(plan.dump_state()))
    evaluate(folder, plan.moves, calls // 5 // N, lambda: text(draw))


def evaluate(folder, moves, size, text):
    with journal.opened(folder / "evaluation-0.jsonl", {"model": "made/up"}) as record:
        problems = []
        for place in range(size):
            attempts = [
                call(record, N * place + k, "evaluation", f"h{place}", move, float(place % 4 == 0), text())
                for k, move in enumerate(moves)
            ]
            problems.append({"id": f"h{place}", "text": text(), "winner": 0, "attempts": attempts})
        scores = tuple(problem["attempts"][0]["score"] for problem in problems)
        curve = tuple(Result(n + 1, scores, 0.25, n + 1, 1200 * (n + 1), 0.001 * (n + 1)) for n in range(N))
        evaluation = plain(Evaluation({"best-of-n": curve, "AuPair": curve}, True))
        record.append("evaluation", 0, moves=[move.id for move in moves], evaluation=evaluation, problems=problems)


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        for done in (True, False):
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch), count, finished=done)
                size = sum(file.stat().st_size for file in Path(scratch).iterdir())
                state = "evaluated" if done else "interrupted"
                print(f"{count} calls, {state}, {size / 1e6:.0f} MB folder: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", MEASURE, scratch], check=True)
