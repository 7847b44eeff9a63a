"""MBPP, HumanEval, HumanEvalFix and CodeContests as examples for `CodeRepair`.

Each example has the inputs `problem` and `public_tests`, and the labels `tests` and `code`, a whole program. A block
of tests carries all that it needs, so that a right answer passes even if it imports other things than the reference.
"""

from __future__ import annotations

import ast
import itertools
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from aupair_domains.code.syntax import try_parse
from aupair_dspy.data import Fields, find_local, read_records
from aupair_dspy.errors import DataError, SetupError

if TYPE_CHECKING:
    import dspy

logger = logging.getLogger(__name__)

_MBPP = "hf://datasets/google-research-datasets/mbpp"
_HUMANEVAL = "hf://datasets/openai/openai_humaneval"
_HUMANEVALFIX = "hf://datasets/bigcode/humanevalpack"
_CODECONTESTS = "hf://datasets/deepmind/code_contests"

_MBPP_SPLITS = {"prompt": range(1, 11), "test": range(11, 511), "validation": range(511, 601), "train": range(601, 975)}
_PYTHON_3 = 3  # in CodeContests' numbering of languages
# What reads as a worked example in these docstrings contradicts the task's own tests and reference.
_WRONG_DOCSTRINGS = {f"HumanEval/{number}" for number in (47, 116, 130, 148)}
_GIVES = r"(?:[ \t]*\n\s*|\s*(?:#\s*)?(?:==?>|--?>|➞|==?|(?:should )?returns?)\s*)"


def load_mbpp(
    source: str | os.PathLike[str] | None = None, *, sanitized: bool = False, split: str | None = None
) -> list[dspy.Example]:
    """Load MBPP in the order of its task ids. Only the asserts name the function, so the first one is in `problem`.

    Args:
        source: `mbpp.jsonl`, `sanitized-mbpp.json` or their folder. By default the hub.
        sanitized: Take the 427 tasks that the authors revised, from the hub or a folder, in place of all 974.
        split: `train`, `validation`, `test` or `prompt`, by the authors' ranges of task ids. By default all four.

    Raises:
        DataError: The source cannot be read.
        SetupError: The split is unknown.
    """
    if split is not None and split not in _MBPP_SPLITS:
        raise SetupError(f"MBPP has no split {split!r}. Use one of: {', '.join(_MBPP_SPLITS)}.")
    path = None if source is None else find_local(source, "sanitized-mbpp.json" if sanitized else "mbpp.jsonl")
    fields = Fields(("task_id", "code", "test_list"), ("text", "prompt", "test_setup_code", "test_imports"))
    if path and path.is_file():
        tasks = [task for task in read_records(path, fields) if not split or task["task_id"] in _MBPP_SPLITS[split]]
    else:
        config = "sanitized" if sanitized else "full"
        parts = [split] if split else _MBPP_SPLITS
        tasks = [task for part in parts for task in read_records(path or _MBPP, fields, split=part, config=config)]
    return [_mbpp_example(task) for task in tasks]


def load_humaneval(source: str | os.PathLike[str] | None = None) -> list[dspy.Example]:
    """Load HumanEval from `HumanEval.jsonl` (gzipped or not), its folder or, by default, the hub.

    The public tests are the docstring's worked examples, where they are plain enough to read.
    """
    fields = Fields(("task_id", "prompt", "entry_point", "canonical_solution", "test"))
    return [
        _example(
            problem=task["prompt"],
            public_tests=[] if task["task_id"] in _WRONG_DOCSTRINGS else _worked_examples(task),
            tests=[_check_block(task, task["test"])],
            code=task["prompt"] + task["canonical_solution"],
        )
        for task in _test_split(source, _HUMANEVAL, None, fields, "HumanEval.jsonl", "HumanEval.jsonl.gz")
    ]


def load_humanevalfix(source: str | os.PathLike[str] | None = None) -> list[dspy.Example]:
    """Load HumanEvalFix for Python from `humanevalpack.jsonl`, its folder or, by default, the hub.

    The buggy program is the input `guess`. The public test is `example_test`, which six tasks lack.
    """
    names = ("prompt", "declaration", "entry_point", "buggy_solution", "canonical_solution", "test")
    fields = Fields(names, optional=("example_test",))
    return [
        _example(
            problem=task["prompt"],
            public_tests=[_check_block(task, task["example_test"])] if "example_test" in task else [],
            guess=task["declaration"] + task["buggy_solution"],
            tests=[_check_block(task, task["test"])],
            code=task["declaration"] + task["canonical_solution"],
        )
        for task in _test_split(source, _HUMANEVALFIX, "python", fields, "humanevalpack.jsonl")
    ]


def load_codecontests(
    source: str | os.PathLike[str] | None = None, *, split: str | None = None, limit: int | None = None
) -> list[dspy.Example]:
    """Load CodeContests, with `{"input", "output"}` cases. `code` is the first Python 3 solution, if there is one.

    Problems that have no tests, or that use files in place of stdin and stdout, are left out with a logged warning.

    Args:
        source: A file with CodeContests' fields, or a folder with `codecontests_sample.jsonl`. By default the hub.
        split: On the hub, `valid` (the default), `test` or `train`, which takes gigabytes unless `limit` is given.
        limit: Stop after this many examples.

    Raises:
        DataError: The source cannot be read.
        SetupError: The limit is not positive.
    """
    if limit is not None and limit < 1:
        raise SetupError(f"limit must be 1 or more, or None for all, not {limit}.")
    path = None if source is None else find_local(source, "codecontests_sample.jsonl")
    optional = ("private_tests", "generated_tests", "solutions", "input_file", "output_file")
    fields = Fields(("name", "description", "public_tests"), optional)
    tasks = read_records(path or _CODECONTESTS, fields, split=split if path and path.is_file() else split or "valid")
    return list(itertools.islice(filter(None, map(_contest_example, tasks)), limit))


def _example(**values: Any) -> dspy.Example:
    import dspy

    inputs = [name for name in values if name not in ("tests", "code")]
    example: dspy.Example = dspy.Example(**values).with_inputs(*inputs)
    return example


def _test_split(
    source: str | os.PathLike[str] | None, hub: str, config: str | None, fields: Fields, *files: str
) -> Iterator[dict[str, Any]]:
    path = None if source is None else find_local(source, *files)
    return read_records(path or hub, fields, split=None if path and path.is_file() else "test", config=config)


def _mbpp_example(task: Mapping[str, Any]) -> dspy.Example:
    text = task.get("text") or task.get("prompt")
    if not text or not task["test_list"]:
        raise DataError(f"MBPP task {task['task_id']} needs a 'text' or a 'prompt', and asserts in 'test_list'.")
    code = task["code"].replace("\r\n", "\n")
    setup = [*task.get("test_imports", ()), task.get("test_setup_code", "").replace("\r\n", "\n")]
    tests = []
    for line in task["test_list"]:
        block = "\n".join(filter(None, [*setup, line.strip()]))
        tests.append("\n".join([*(needed for needed in _imports(code, block) if needed not in setup), block]))
    problem = f"{text.strip()}\nYour code should pass this test:\n{tests[0]}"
    return _example(problem=problem, public_tests=tests[:1], tests=tests, code=code)


def _contest_example(task: Mapping[str, Any]) -> dspy.Example | None:
    public = _cases(task, "public_tests")
    tests = public + _cases(task, "private_tests") + _cases(task, "generated_tests")
    if not tests or "input_file" in task or "output_file" in task:
        logger.warning("Left out %r: it has no tests on stdin and stdout.", task["name"])
        return None
    solutions = task.get("solutions", {"language": []})
    reference = {}
    if _PYTHON_3 in solutions["language"]:
        reference["code"] = solutions["solution"][solutions["language"].index(_PYTHON_3)]
    return _example(problem=task["description"], public_tests=public, tests=tests, **reference)


def _cases(task: Mapping[str, Any], kind: str) -> list[dict[str, str]]:
    cases = task.get(kind) or {"input": [], "output": []}
    try:
        return [{"input": text, "output": output} for text, output in zip(cases["input"], cases["output"], strict=True)]
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{task['name']!r}: {kind} must hold lists 'input' and 'output' of one length.") from None


def _parse(code: str) -> ast.Module:
    """Parse code from a data set. Broken code counts as empty here: running it later reports it with its example."""
    return try_parse(code) or ast.Module([], [])


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(_parse(code)) if isinstance(node, ast.Name)}


def _imports(program: str, test: str) -> list[str]:
    """Return the program's import statements that the test relies on."""
    body = _parse(program).body
    used = _names(test) - {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return [
        ast.unparse(node)
        for node in body
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any((alias.asname or alias.name).split(".")[0] in used for alias in node.names)
    ]


def _check_block(task: Mapping[str, Any], test: str) -> str:
    """Return a block that defines HumanEval's `check` and calls it on the task's function."""
    # HumanEvalFix's task 119 has the body of its solution pasted above its public test.
    block = re.sub(r"\A(?:[ \t].*\n|\n)*", "", test).strip()
    if not re.search(r"^check\(", block, re.MULTILINE):
        block += f"\n\ncheck({task['entry_point']})"
    used = _names(block) - {task["entry_point"]}
    helpers = [node for node in _parse(task["prompt"]).body if isinstance(node, ast.FunctionDef) and node.name in used]
    if helpers:  # only a block that parses can name one
        # In a scope of their own, the prompt's helpers neither rely on the answer's nor replace them.
        scope = _parse("def run_check(): pass\nrun_check()")
        vars(scope.body[0])["body"] = [*helpers, *_parse(block).body]
        block = ast.unparse(scope)
    return "\n".join([*_imports(task["prompt"], block), block])


def _worked_examples(task: Mapping[str, Any]) -> list[str]:
    """Return an assert for each call on literals in the docstring that is followed by a literal result."""
    name = task["entry_point"]
    asserts = []
    for call, result in re.findall(
        rf"\b({re.escape(name)}\(.*?\)){_GIVES}(.+)", task["prompt"].split(f"def {name}")[-1]
    ):
        statement = f"assert {call} == {result}"
        match _parse(statement).body:
            case [ast.Assert(ast.Compare(ast.Call(ast.Name()), [ast.Eq()], [_]), None) as node]:
                if _names(statement) == {name} and statement.count(f"{name}(") == 1:
                    asserts.append(ast.unparse(node))
    return list(dict.fromkeys(asserts))
