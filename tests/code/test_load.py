"""`CodeRepair` with many callers, many tests and slow tests."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest

from aupair_domains.code import CodeRepair, Job, Limits, LocalSandbox
from aupair_dspy.errors import OutageError

pytestmark = pytest.mark.linux

SQUARE = dspy.Prediction(code="def f(n): return n * n")


class Counting:
    def __init__(self):
        self.jobs = 0

    def run(self, job):
        self.jobs += 1
        return LocalSandbox().run(job)


def cores():
    return len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def f(n): return n", ["assert f(1) == 1", "assert f(2) == 4", "assert f(0) == 0"]),
        ("print(1 // int(input()))", [{"input": n, "output": "1"} for n in ("1", "0", "2")]),
    ],
)
def test_a_public_test_that_is_also_hidden_runs_once(code, tests):
    domain, answer = CodeRepair(sandbox=Counting()), dspy.Prediction(code=code)
    domain.verify({"public_tests": tests[:2]}, answer)
    verdict = domain.score(dspy.Example(tests=tests), answer)
    assert domain.sandbox.jobs == 3
    assert verdict == CodeRepair().score(dspy.Example(tests=tests), answer)


def test_an_outcome_is_not_reused_under_other_rules():
    domain, row = CodeRepair(), {"input": "", "output": "1\n2"}
    answer = dspy.Prediction(code="print(1, 2)")
    assert domain.verify({"public_tests": [row]}, answer).score == 1
    assert domain.score(dspy.Example(tests=[row, {"input": "", "output": "1 2\n3 4"}]), answer).score == 0

    answer = dspy.Prediction(code="def odd(n): return n % 2\ndef filter(keep, xs): return [1]")
    tests = ["assert filter(odd, [1, 2]) == [1]"]
    assert [domain.score(dspy.Example(problem=one, tests=tests), answer).score for one in ("", "`filter`")] == [0, 1]

    example, answer = dspy.Example(tests=["f()"]), dspy.Prediction(code="import time\ndef f(): time.sleep(0.3)")
    domain.timeout = 0.1
    assert domain.score(example, answer).score == 0
    domain.timeout = 10
    assert domain.score(example, answer).score == 1


def test_a_large_suite_keeps_its_order_and_each_test_is_fresh():
    code = "import math\ndef f(n):\n    math.calls = getattr(math, 'calls', 0) + 1\n    return n * math.calls"
    tests = [f"assert f({n}) == {n + (n % 50 == 37)}" for n in range(200)]
    verdict = CodeRepair().score(dspy.Example(tests=tests), dspy.Prediction(code=code))
    assert verdict.feedback.startswith("Passed 196 of 200 tests. First failure: `assert f(37) == 38`")


def test_an_outage_in_a_large_suite_is_no_score():
    class Breaks(LocalSandbox):
        def run(self, job):
            if b"f(13)" in job.files["spec"]:
                raise OutageError("broken")
            return super().run(job)

    with pytest.raises(OutageError, match="broken"):
        CodeRepair(sandbox=Breaks()).score(dspy.Example(tests=[f"assert f({n}) >= 0" for n in range(30)]), SQUARE)


@pytest.mark.parametrize("prelude", ["", "import sys\n"])
def test_no_stream_carries_over_to_the_next_job(prelude):
    source = "import sys; print(sys.stdin.read()); print(end='e', file=sys.stderr); open('/dev/stdin', 'a').write('x')"
    for text in (b"a long first input", b"", b"b"):
        result = LocalSandbox().run(Job(("python", "-c", prelude + source), stdin=text, prelude=prelude))
        assert (result.stdout, result.stderr) == (text + b"\n", b"e")


def test_output_is_not_counted_as_disk():
    command = ("python", "-c", "import time\nprint('a' * (3 << 20)); time.sleep(0.2)")
    assert LocalSandbox().run(Job(command, limits=Limits(disk_mb=1), prelude="import time\n")).exceeded is None


def test_200_callers_get_their_own_verdicts_from_a_bounded_pool():
    def servers():
        return sum(len(path.read_text().split()) for path in Path("/proc/self/task").glob("*/children"))

    def check(n):
        example = dspy.Example(tests=[f"assert f({n}) == {n * n + n % 2}"])
        return domain.score(example, SQUARE).feedback

    domain, before, threads = CodeRepair(), servers(), threading.active_count()
    with ThreadPoolExecutor(200) as pool:
        for n, feedback in enumerate(pool.map(check, range(400))):
            assert feedback.endswith(f"got {n * n}" if n % 2 else "Passed 1 of 1 tests.")
    assert servers() <= before + 4 * cores()
    assert threading.active_count() <= threads


def test_slow_jobs_that_fill_every_place_let_a_quick_one_through_and_still_end_well(tmp_path):
    def slow(n):
        source = "import os, time\nopen('fresh', 'x'); print(input())\nwhile not os.path.exists(%r): time.sleep(0.05)"
        job = Job(("python", "-c", source % str(tmp_path / "go")), stdin=b"%d" % n, limits=Limits(seconds=60))
        return LocalSandbox().run(job)

    count = 5 * cores()
    with ThreadPoolExecutor(count) as pool:
        results = [pool.submit(slow, n) for n in range(count)]
        try:
            time.sleep(0.3)
            assert CodeRepair().score(dspy.Example(tests=["assert f(3) == 9"]), SQUARE).score == 1
            assert not any(result.done() for result in results)
        finally:
            (tmp_path / "go").touch()
    assert [(one.result().status, one.result().stdout) for one in results] == [(0, b"%d\n" % n) for n in range(count)]
