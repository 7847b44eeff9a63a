"""Files that released versions wrote, in `stored/<format version>`. They are never written again."""

import shutil
from pathlib import Path

import dspy
import pytest

from aupair_dspy import Portfolio
from aupair_dspy.report import Report
from simulated import Quiz, accuracy, compiled_with, model

RUNS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_released_run_opens_whole(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    loaded = Portfolio(dspy.Predict("question -> answer"), Quiz())
    loaded.load(folder / "portfolio.json")
    assert (loaded.n, len(loaded.candidates), accuracy(loaded, model())) == (2, 9, 1)
    assert compiled_with(model(), compiling={"pairs": folder}).candidates == loaded.candidates
    assert "Question 9 on adding" in Report(folder).html
