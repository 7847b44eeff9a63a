"""Files that released versions wrote, in `stored/<format version>`. They are never written again."""

import json
import shutil
from pathlib import Path

import dspy
import pytest

from aupair_dspy import Portfolio
from aupair_dspy.report import Report
from simulated import Quiz, accuracy, compiled_with, model, questions

RUNS = sorted((Path(__file__).parent / "stored").iterdir())


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_released_run_opens_whole(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    loaded = Portfolio(dspy.Predict("question -> answer"), Quiz())
    loaded.load(folder / "portfolio.json")
    assert (loaded.n, len(loaded.candidates), accuracy(loaded, model())) == (2, 9, 1)
    assert compiled_with(model(), compiling={"pairs": folder}).candidates == loaded.candidates
    assert "Question 9 on adding" in Report(folder).html


def compiled_again(folder, max_calls=70):
    """Compile as the stored runs were, and return the portfolio and the calls that it took."""
    lm = model()
    compiled = compiled_with(lm, trainset=questions(range(16)), n=2, max_calls=max_calls, run_dir=folder)
    return compiled, len(lm.engine.calls)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_finished_run_gives_the_portfolio_that_was_paid_for(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    for max_calls in (70, 70, 30):
        assert compiled_again(folder, max_calls)[1] == 0
        assert json.loads((folder / "portfolio.json").read_bytes()) == json.loads((run / "portfolio.json").read_bytes())
        (folder / "portfolio.json").unlink()


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
@pytest.mark.parametrize(("part", "max_calls"), [(0.1, 70), (0.5, 70), (0.95, 70), (0.95, 50), (1, 75), (1, 200)])
def test_a_released_run_goes_on_from_what_it_paid_for(run, tmp_path, part, max_calls):
    lines = (run / "journal.jsonl").read_bytes().splitlines(keepends=True)
    kept = b"".join(lines[: int(part * len(lines))])
    (tmp_path / "journal.jsonl").write_bytes(kept)
    if part == 1:
        shutil.copy(run / "portfolio.json", tmp_path)
    compiled, calls = compiled_again(tmp_path, max_calls)
    paid = kept.count(b'"type": "sent"')
    assert paid + calls == sum(compiled.summary.calls.values()) <= max(max_calls, paid)
    assert calls <= max(0, 0.95 * max_calls - paid)  # The reserve for retries is left alone.
    assert accuracy(compiled, model()) == 1
    assert len(set(map(str, compiled.candidates))) == len(compiled.candidates)
    assert "Question 9 on adding" in Report(tmp_path).html

    # Stopped again just before its end, it retraces its own course for nothing.
    lines = (tmp_path / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "journal.jsonl").write_bytes(b"".join(lines[:-1]))
    again, calls = compiled_again(tmp_path, max_calls)
    assert (again.moves, calls) == (compiled.moves, 0)
