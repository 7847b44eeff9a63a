"""The problems of the code demo: short functions, at the level of the embedded model."""

from __future__ import annotations

import tomllib
from importlib.resources import files

import dspy

from aupair_domains.code import CodeRepair
from aupair_dspy.domain import Domain


def demo() -> tuple[dspy.Module, Domain, list[dspy.Example], list[dspy.Example]]:
    """Return the program, the domain, the training examples and the held-out ones.

    The problems are listed by topic and dealt out in turn, so both halves cover every topic.
    """
    text = (files("aupair_domains.code") / "demo_problems.toml").read_text(encoding="utf-8")
    examples = [
        dspy.Example(
            problem=f"{entry['task']}\n{entry['tests'][0]}",
            public_tests=entry["tests"][:1],
            tests=entry["tests"],
            code=entry["code"],
        ).with_inputs("problem", "public_tests")
        for entry in tomllib.loads(text)["problems"]
    ]
    return dspy.Predict("problem -> code"), CodeRepair(), examples[0::2], examples[1::2]
