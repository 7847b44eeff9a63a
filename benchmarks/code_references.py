"""Score the reference solutions of the public code data sets, one at a time, and list every surprise.

Usage: python benchmarks/code_references.py DATA_FOLDER [humaneval|mbpp|humanevalfix|codecontests ...]
"""

import sys
from pathlib import Path

import dspy

from aupair_domains.code import CodeRepair, loaders


def main(data: Path, chosen: list[str]) -> None:
    """Print how many answers of each set pass. Those of HumanEvalFix are its bugs, and should fail."""
    sets = {
        "humaneval": (loaders.load_humaneval, "code"),
        "mbpp": (lambda folder: loaders.load_mbpp(folder, sanitized=True), "code"),
        "humanevalfix": (loaders.load_humanevalfix, "guess"),
        "codecontests": (loaders.load_codecontests, "code"),
    }
    domain = CodeRepair()
    for name in chosen or sets:
        load, field = sets[name]
        examples = load(data / name)
        verdicts = [domain.score(example, dspy.Prediction(code=example[field])) for example in examples]
        passed = sum(verdict.score == 1 for verdict in verdicts)
        print(f"{name}: {passed} of {len(examples)} pass", flush=True)
        for place, verdict in enumerate(verdicts):
            if (verdict.score == 1) != (field == "code"):
                print(f"  {place}: {verdict.feedback}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
