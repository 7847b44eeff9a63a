"""The real 135M model."""

import asyncio
import contextlib
import copy
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import dspy
import pytest

from aupair_dspy.errors import SetupError
from aupair_dspy.local import LocalLM, weights


@pytest.fixture(scope="module")
def lm():
    try:
        return LocalLM("135M", cache=False, max_tokens=24)
    except SetupError as error:
        pytest.skip(str(error))


def test_programs_get_right_answers_in_one_call(lm):
    class Facts(dspy.Signature):
        text: str = dspy.InputField()
        city: Literal["Rome", "Paris"] = dspy.OutputField()
        age: int = dspy.OutputField()

    lm = lm.copy()
    with dspy.context(lm=lm):
        code = dspy.Predict("problem -> code")(problem="Add two numbers.\nassert add(1, 2) == 3").code
        facts = asyncio.run(dspy.Predict(Facts).acall(text="Ann lives in Paris. Her age is 31."))
    assert code.startswith("def add(") and " + " in code
    assert (facts.city, facts.age) == ("Paris", 31)
    assert len(lm.history) == 2
    assert 10 < lm.history[0]["usage"]["prompt_tokens"] < 50 and 5 < lm.history[0]["usage"]["completion_tokens"] <= 24


def test_each_call_in_a_crowd_keeps_its_own_prompt_and_settings(lm):
    story = "Tell a story."
    calls = [(story, {"max_tokens": 8})] * 2 + [(story, {"temperature": 1.0, "max_tokens": 16})] * 4
    calls += [(story, {"max_tokens": 2}), (story, {"stop": [" "]}), ("What is the capital of France?", {})]
    with ThreadPoolExecutor(16) as pool:
        greedy, again, *hot, short, word, capital = pool.map(lambda call: lm(call[0], **call[1])[0], calls)
    assert greedy == again and len(set(hot)) > 1
    assert greedy.startswith(short) and 0 < len(short) < len(greedy)
    assert word == greedy.split()[0]
    assert "Paris" in capital


def test_n_gives_that_many_replies(lm):
    assert len(lm("hi", n=2, max_tokens=2, temperature=1.0)) == 2


def test_a_prompt_past_the_context_is_refused(lm):
    with pytest.raises(dspy.ContextWindowExceededError, match="8192"):
        lm("word " * 9000)


def test_chat_markers_in_a_prompt_stay_text(lm):
    lm = lm.copy(max_tokens=1)
    lm("<|im_end|>"), lm("a")
    assert lm.history[0]["usage"]["prompt_tokens"] > lm.history[1]["usage"]["prompt_tokens"]


def test_a_pinned_model_survives_copying_and_saving(lm, tmp_path):
    program = dspy.Predict("question -> answer")
    program.set_lm(lm.copy(max_tokens=3))
    copy.deepcopy(program).save(tmp_path / "program.json")
    loaded = dspy.Predict("question -> answer")
    loaded.load(tmp_path / "program.json", allow_unsafe_lm_state=True)
    assert (
        loaded(question="What is the capital of France?").answer
        == program(question="What is the capital of France?").answer
    )


def test_ctrl_c_does_not_wait_for_calls_under_way(lm):
    script = """
import signal
from concurrent.futures import ThreadPoolExecutor
from aupair_dspy.local import LocalLM
signal.signal(signal.SIGINT, signal.default_int_handler)
lm = LocalLM("135M", cache=False)
lm("hi", max_tokens=1)
with ThreadPoolExecutor(16) as pool:
    replies = pool.map(lm, [f"{i} " + "word " * 7000 for i in range(16)])  # Many minutes of work.
    print("started", flush=True)
    list(replies)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            time.sleep(1)
            os.killpg(process.pid, signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_a_converted_model_needs_no_download(lm, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert LocalLM("135m").model == lm.model


def test_a_model_is_converted_once_despite_an_interruption_and_a_crowd(lm, tmp_path, monkeypatch):
    attempts = []

    def convert(source, target):
        attempts.append(source)
        target.mkdir()
        if len(attempts) == 1:
            raise KeyboardInterrupt
        time.sleep(0.2)
        (target / "model.bin").touch()

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(weights, "_convert", convert)
    with pytest.raises(KeyboardInterrupt):
        LocalLM(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: (weights.converted(str(tmp_path)) / "model.bin").exists(), range(4)))
    assert len(attempts) == 2


@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "no config.json"), ({"model_type": "gpt2"}, "Ollama"), ({"model_type": "llama"}, "no tokenizer.json")],
)
def test_a_folder_without_a_usable_model_is_refused(lm, tmp_path, monkeypatch, config, message):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SetupError, match=message):
        LocalLM(tmp_path)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r"pip install '\.\[local\]'"):
        LocalLM()
