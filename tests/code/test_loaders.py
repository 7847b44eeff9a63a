import json

import datasets
import dspy
import pytest

from aupair_domains.code import CodeRepair
from aupair_domains.code.loaders import load_codecontests, load_humaneval, load_humanevalfix, load_mbpp
from aupair_dspy.errors import DataError, SetupError

PROMPT = '''import math


def square(x):
    return math.pow(x, 2)


def root(x):
    """Undo square.
    >>> root(4)
    2.0
    root(9) => 3.0
    root(x) = the root of x
    """
'''
HUMANEVAL = {
    "task_id": "Sample/0",
    "prompt": PROMPT,
    "entry_point": "root",
    "canonical_solution": "    return x ** 0.5\n",
    "test": "\n\ndef check(candidate):\n    assert square(candidate(16)) == 16\n",
}


def score(example, code):
    return CodeRepair().score(example, dspy.Prediction(code=code)).score


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_humaneval_test_calls_check_and_brings_its_own_helpers(tmp_path):
    [example] = load_humaneval(write(tmp_path / "HumanEval.jsonl", HUMANEVAL).parent)
    assert dict(example.inputs()) == {
        "problem": PROMPT,
        "public_tests": ["assert root(4) == 2.0", "assert root(9) == 3.0"],
    }
    assert score(example, example.code) == 1
    assert score(example, "def root(x): return x ** 0.5") == 1
    assert score(example, "def square(): return 0.5\ndef root(x): return x ** square()") == 1
    assert score(example, "def root(x): return 1") == 0
    assert score(example, "def square(x): return 16\ndef root(x): return 1") == 0


def test_an_mbpp_test_brings_its_setup_and_imports(tmp_path):
    asserts = ["assert math.isclose(half(four), 2)", "assert half(0) == 0"]
    code = "import math, os\r\nimport re\r\ndef half(x):\r\n  return x / 2"
    task = {"task_id": 601, "text": "Halve.", "code": code, "test_setup_code": "four = 4", "test_list": asserts}
    [example] = load_mbpp(write(tmp_path / "tasks.jsonl", task, task | {"task_id": 600}), split="train")
    assert example.public_tests == [f"import math, os\nfour = 4\n{asserts[0]}"]
    assert asserts[0] in example.problem
    assert asserts[1] not in example.problem
    assert score(example, example.code) == score(example, "def half(x): return x * 0.5") == 1
    assert score(example, "def half(x): return 0") == 0.5


def test_mbpp_in_the_layout_of_the_hub(tmp_path):
    ids = {"prompt": 1, "test": 11, "validation": 511, "train": 601}
    configs = []
    for config, text in {"full": "text", "sanitized": "prompt"}.items():
        for split, number in ids.items():
            task = {"task_id": number, text: f"{config} {split}", "code": "a = 1", "test_list": ["assert a"]}
            datasets.Dataset.from_list([task]).to_parquet(tmp_path / config / f"{split}.parquet")
        files = [{"split": split, "path": f"{config}/{split}.parquet"} for split in ids]
        configs.append({"config_name": config, "data_files": files})
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert [example.problem.split("\n")[0] for example in load_mbpp(tmp_path)] == [f"full {split}" for split in ids]
    [example] = load_mbpp(tmp_path, sanitized=True, split="test")
    assert example.problem.startswith("sanitized test")


def test_codecontests_in_the_layout_of_the_hub(tmp_path, caplog):
    def cases(*texts):
        return {"input": list(texts), "output": list(texts)}

    echo = {
        "name": "echo",
        "description": "Echo.",
        "public_tests": cases("007"),
        "private_tests": cases(),
        "generated_tests": cases("NULL"),
        "solutions": {"language": [1, 3], "solution": ["print raw_input()", "print(input())"]},
        "input_file": "",
    }
    unsolved = echo | {"solutions": {"language": [2], "solution": ["int main() {}"]}}
    problems = [echo | {"name": "files", "input_file": "in.txt"}, echo, unsolved, echo]
    datasets.Dataset.from_list(problems).to_parquet(tmp_path / "data/valid-00000-of-00001.parquet")
    first, second = load_codecontests(tmp_path, limit=2)
    assert first.public_tests == [{"input": "007", "output": "007"}]
    assert first.tests == [*first.public_tests, {"input": "NULL", "output": "NULL"}]
    assert score(first, first.code) == 1
    assert "code" not in second
    assert "Left out 'files'" in caplog.text


def test_wrong_sources_are_named(tmp_path):
    with pytest.raises(DataError, match="no file or folder"):
        load_mbpp("dta/mbpp")
    with pytest.raises(DataError, match="no column 'code', 'test_list'"):
        load_mbpp(write(tmp_path / "other.jsonl", HUMANEVAL))
    with pytest.raises(SetupError, match="no split 'dev'"):
        load_mbpp(tmp_path, split="dev")


def assert_references_pass(examples):
    domain = CodeRepair()
    for example in examples:
        answer = dspy.Prediction(code=example.code)
        assert domain.score(example, answer).score == 1, example.problem
        assert domain.verify(dict(example.inputs()), answer).accepted == bool(example.public_tests), example.problem


def test_published_mbpp(shared):
    folder = shared / "data/mbpp"
    full, sanitized = load_mbpp(folder), load_mbpp(folder, sanitized=True)
    assert (len(full), len(sanitized), len(load_mbpp(folder, split="test"))) == (974, 427, 500)
    with_imports = [example for example in sanitized if example.tests[0].startswith("import")]
    assert_references_pass([full[0], full[366], full[595], full[926], sanitized[0], *with_imports[:2]])


def test_published_humaneval(shared):
    examples = load_humaneval(shared / "data/humaneval")
    assert (len(examples), sum(bool(example.public_tests) for example in examples)) == (164, 133)
    assert_references_pass(examples[number] for number in (0, 32, 38, 47, 50, 116, 130, 148))


def test_published_humanevalfix(shared):
    examples = load_humanevalfix(shared / "data/humanevalfix")
    assert (len(examples), sum(bool(example.public_tests) for example in examples)) == (164, 158)
    assert examples[119].public_tests[0].startswith("def check(match_parens):")
    sample = [examples[number] for number in (0, 32, 38, 50, 119)]
    assert_references_pass(examples)
    assert all(score(example, example.inputs().guess) == 0 for example in sample)


def test_a_parameter_named_like_the_answers_function_may_be_nested():
    block = "def run():\n    def check(f):\n        assert abs(f(-2)) == 2\n    check(f)\nrun()"
    assert score(dspy.Example(tests=[block]), "def f(n): return n") == 1


def test_published_codecontests(shared):
    folder = shared / "data/codecontests"
    examples = load_codecontests(folder)
    names = [json.loads(line)["name"] for line in (folder / "codecontests_sample.jsonl").read_bytes().splitlines()]
    failing = (folder / "reference_failures.txt").read_text(encoding="utf-8")
    assert_references_pass([example for example, name in zip(examples, names, strict=True) if name not in failing][:2])
