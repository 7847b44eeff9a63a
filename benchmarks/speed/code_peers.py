"""Time human-eval or evalplus on HumanEval's references, and print the seconds.

Both fork for each answer, so they get a process without DSPy, whose size would slow them down.

Usage: python -m benchmarks.speed.code_peers human-eval|evalplus HumanEval.jsonl
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

Task = dict[str, str]


def human_eval() -> Callable[[Task], bool]:
    """Return the check that `evaluate_functional_correctness` runs for each answer."""
    from human_eval.execution import check_correctness

    return lambda task: check_correctness(task, task["canonical_solution"], timeout=10)["passed"]


def evalplus() -> Callable[[Task], bool]:
    """Return the check that `evalplus.evaluate` runs. It takes a function and inputs, so `check` is the one call."""
    from evalplus.eval import PASS, untrusted_check

    def passes(task: Task) -> bool:
        code = f"{task['prompt']}{task['canonical_solution']}\n{task['test']}\n"
        code += f"def run_check():\n    check({task['entry_point']})\n    return True\n"
        return untrusted_check("humaneval", code, [[]], "run_check", [True], atol=0, ref_time=[2.5])[0] == PASS

    return passes


def main(peer: str, file: str) -> None:
    """Print the time for all the tasks, imports and one warming call aside."""
    passes = {"human-eval": human_eval, "evalplus": evalplus}[peer]()
    tasks = [json.loads(line) for line in Path(file).read_text().splitlines()]
    passes(tasks[0])
    started = time.perf_counter()
    failed = [task["task_id"] for task in tasks if not passes(task)]
    seconds = time.perf_counter() - started
    if failed:
        sys.exit(f"{peer} failed the references of {failed}.")
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
