"""Answers that public harnesses misjudge, each with the score that it deserves."""

import json
from pathlib import Path

import dspy
import pytest

from aupair_domains.code import CodeRepair

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]


def parameter(case):
    starts_process = "subprocess" in case["code"]
    return pytest.param(case, id=case["name"], marks=[pytest.mark.linux] * starts_process)


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_case_gets_its_score(case):
    example = dspy.Example(tests=case.get("tests") or case["io"])
    verdict = CodeRepair(timeout=1).score(example, dspy.Prediction(code=case["code"]))
    assert verdict.score == case["score"], f"{case['why']} {verdict.feedback}"
