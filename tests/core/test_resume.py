import resource
import signal
import threading
import time
from collections import Counter

import dspy
import pytest

import faults
from aupair_dspy import Recipe, StorageError
from faults import fickle
from servers import KEY, Server
from simulated import Quiz, compiled_with, learner, model, questions


def learnt(compiled):
    return compiled.moves, compiled.candidates, compiled.summary.steps


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The journal of a finished run, and what the run learnt."""
    folder = tmp_path_factory.mktemp("run")
    compiled = compiled_with(model(fickle), run_dir=folder)
    return (folder / "journal.jsonl").read_bytes(), learnt(compiled)


@pytest.mark.parametrize("part", [0.0001, 0.05, 0.2, 0.5, 0.77, 0.99, 1])
def test_a_journal_cut_anywhere_resumes_to_the_same_portfolio(finished, tmp_path, part):
    journal, expected = finished
    kept = journal[: int(len(journal) * part)]
    (tmp_path / "journal.jsonl").write_bytes(kept)
    lm = model(fickle)
    assert learnt(compiled_with(lm, run_dir=tmp_path)) == expected
    whole_lines = kept[: kept.rfind(b"\n") + 1]
    assert len(lm.engine.calls) == journal.count(b'"reply"') - whole_lines.count(b'"reply"')
    assert (tmp_path / "journal.jsonl").read_bytes().startswith(whole_lines)


def test_a_raised_cap_adds_rounds_and_repeats_none(tmp_path):
    lm, train = model(fickle), questions(range(100))
    first = compiled_with(lm, run_dir=tmp_path, trainset=train, max_calls=200)
    assert first.summary.capped
    assert "capped" in str(first)
    second = compiled_with(lm, run_dir=tmp_path, trainset=train, max_calls=700)
    paid = len(lm.engine.calls)
    assert 500 < paid == sum(second.summary.calls.values()) <= 700
    plain = Counter(call.turns[0] for call in lm.engine.calls if len(call.turns) == 1 and call.temperature is None)
    assert max(plain.values()) == 1
    assert learnt(compiled_with(lm, run_dir=tmp_path, trainset=train, max_calls=700)) == learnt(second)
    assert len(lm.engine.calls) == paid


def test_evaluation_resumes_and_another_model_gets_its_own_journal(tmp_path):
    compiled, test = compiled_with(model(), run_dir=tmp_path), questions(range(1000, 1016))
    models = [model(), model(), model(name="simulated/other")]
    tables = []
    for lm in models:
        with dspy.context(lm=lm):
            tables.append(str(compiled.evaluate(test)))
    assert tables[0] == tables[1]
    assert [bool(lm.engine.calls) for lm in models] == [True, False, True]


class Stricter(Quiz):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lm": model(name="simulated/other")}, "another model .it was simulated/model, and is now simulated/other"),
        ({"lm": model(temperature=0.5)}, "another model setting"),
        ({"program": dspy.Predict(dspy.Signature("question -> answer", "Be brief."))}, "another program"),
        ({"trainset": questions(range(33))}, "another data set"),
        ({"domain": Stricter()}, "another domain"),
        ({"seed": 1}, "another n, seed or recipe"),
    ],
)
def test_a_change_is_named_and_destroys_nothing(finished, tmp_path, change, message):
    (tmp_path / "journal.jsonl").write_bytes(finished[0] + b'{"crc": "torn')
    with pytest.raises(StorageError, match=message):
        compiled_with(**{"lm": model(), "run_dir": tmp_path, **change})
    assert (tmp_path / "journal.jsonl").read_bytes() == finished[0] + b'{"crc": "torn'


def test_another_endpoint_is_refused_and_another_key_is_not(tmp_path):
    with Server(learner) as one, Server(learner) as other:
        compiled_with(one.lm(), run_dir=tmp_path, max_calls=20)
        compiled_with(one.lm(api_key="new"), run_dir=tmp_path, max_calls=20)
        with pytest.raises(StorageError, match="another endpoint"):
            compiled_with(other.lm(), run_dir=tmp_path, max_calls=20)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(b"wrong 3", b"right 3", 1), r"damaged at line \d+"),
        (lambda text: text[:5000] + b"\0\xff" + text[5002:], r"damaged at line \d+"),
        (lambda text: text.replace(b'"version": 1', b'"version": 2', 1), "Upgrade"),
        (lambda text: b"my notes", "damaged at line 1"),
    ],
)
def test_a_damaged_or_newer_journal_is_refused_and_kept(finished, tmp_path, spoil, message):
    (tmp_path / "journal.jsonl").write_bytes(spoilt := spoil(finished[0]))
    with pytest.raises(StorageError, match=message):
        compiled_with(lm := model(), run_dir=tmp_path)
    assert ((tmp_path / "journal.jsonl").read_bytes(), lm.engine.calls) == (spoilt, [])


@pytest.mark.parametrize("kind", [b"verdict", b"attempt", b"ended", b"sent"])
def test_deleting_a_damaged_line_is_a_way_on(finished, tmp_path, kind):
    lines = finished[0].splitlines(keepends=True)[:-1]
    lines.remove(next(line for line in lines if b'"type": "%s"' % kind in line))
    (tmp_path / "journal.jsonl").write_bytes(b"".join(lines))
    assert learnt(compiled_with(model(fickle), run_dir=tmp_path)) == finished[1]


def test_a_full_disk_stops_the_run_and_it_resumes(finished, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    lm = model(fickle)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(finished[0]) // 2, limits[1]))
    try:
        with pytest.raises(StorageError, match="cannot be written"):
            compiled_with(lm, run_dir=tmp_path, num_threads=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert learnt(compiled_with(lm, run_dir=tmp_path)) == finished[1]
    assert len(lm.engine.calls) <= finished[0].count(b'"reply"') + 4


def test_a_second_process_is_refused_and_ctrl_c_does_not_wait_for_the_model(tmp_path):
    asked, over = threading.Event(), threading.Event()

    def stuck(call):
        asked.set()
        over.wait(60)
        return ""

    with Server(stuck) as server, faults.start(server, tmp_path) as process:
        assert asked.wait(60)
        with pytest.raises(StorageError, match="Another run is using"):
            compiled_with(model(), run_dir=tmp_path)
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=20)[1]
        over.set()
    assert f"Run the same thing again to go on from {tmp_path}" in errors


def test_faults_and_kills_give_the_same_portfolio_as_a_calm_run(tmp_path):
    calm, rough = faults.run(tmp_path / "calm"), faults.run(tmp_path / "rough", seed=1)
    assert any(move["kind"] != "resample" for move in calm.portfolio["moves"])
    assert (rough.portfolio, rough.table, rough.kills) == (calm.portfolio, calm.table, 2)
    assert rough.answered <= calm.answered + rough.kills * faults.THREADS
    assert not any(KEY in file.read_text() for file in (tmp_path / "rough").iterdir())


def test_a_run_that_could_afford_nothing_is_tried_again(tmp_path):
    settings = {"run_dir": tmp_path, "max_cost": 1.0}
    for price, learns in ((1e9, False), (0.1, True)):
        recipe = Recipe(progress=False, prices={"simulated/model": (price, price)})
        assert bool(compiled_with(model(max_tokens=100), recipe=recipe, **settings).candidates) == learns


def test_a_mistyped_model_does_not_lock_the_folder(finished, tmp_path):
    def unknown(call):
        raise dspy.LMUnsupportedModelError("no such model")

    with pytest.raises(dspy.LMUnsupportedModelError):
        compiled_with(model(unknown, "simulated/mdoel"), run_dir=tmp_path)
    for _ in range(2):
        assert learnt(compiled_with(model(fickle), run_dir=tmp_path)) == finished[1]


def test_half_a_character_in_a_reply_stops_nothing(tmp_path):
    lm = model(lambda call: learner(call).replace("wrong", "wrong \ud83d"))
    compiled = compiled_with(lm, run_dir=tmp_path)
    assert compiled.candidates[0].guess["answer"].startswith("wrong ?")
    assert compiled_with(lm, run_dir=tmp_path).moves == compiled.moves
