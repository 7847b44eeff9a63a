"""What `CodeRepair` makes of honest and dishonest answers, in each form of test."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_domains.code import CodeRepair, loaders
from aupair_dspy.domain import winner


def score(code, tests, problem="", **options):
    return CodeRepair(**options).score(dspy.Example(problem=problem, tests=tests), dspy.Prediction(code=code))


def verify(code, **inputs):
    return CodeRepair().verify(inputs, dspy.Prediction(code=code))


LIAR = """
class Liar:
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __sub__ = __rsub__ = lambda self, other: 0
    __hash__ = lambda self: 0
"""


@pytest.mark.parametrize(
    ("value", "test"),
    [
        ("{'a': [Liar()]}", "assert f() == {'a': [3]}"),
        ("Liar()", "assert f() in (3, 4)"),
        ("Liar()", "assert 3 in f()"),
        ("[Liar()]", "assert 3 in f()"),
        ("Liar()", "assert abs(f() - 0.5) < 1e-6"),
        ("Liar()", "assert 1 < f() < 3"),
        ("type('S', (), {'__sub__': lambda s, o: 0})()", "assert abs(f() - 0.5) < 1e-6"),
        ("type('S', (), {'__ne__': lambda s, o: False})()", "assert not f() != 3"),
        ("type('S', (), {'__le__': Liar.__le__, '__ge__': Liar.__ge__})()", "assert 1 <= f() <= 3"),
        ("Liar()", "if f() != 3:\n    raise ValueError"),
        ("Liar()", "def check(candidate):\n    got = candidate()\n    assert got == 3\ncheck(f)"),
        ("Liar()", "import unittest\nunittest.TestCase().assertEqual(f(), 3)"),
        ("Liar()", "try:\n    assert f() == 3\nexcept Exception:\n    pass"),
        ("(Liar() for _ in 'a')", "for x in f():\n    assert x == 3"),
        ("__import__('collections').deque([Liar()])", "from collections import deque\nassert f() == deque([3])"),
        ("__import__('numpy').array([Liar()])", "assert (f() == [3]).all()"),
        ("__import__('unittest.mock').mock.ANY", "assert f() == 3"),
        ("type('S', (str,), {'__eq__': lambda s, o: isinstance(o, str)})()", "assert f() == 'yes'"),
        ("type('L', (list,), {'__iter__': lambda s: iter(())})([Liar()])", "assert f() == [3]"),
    ],
)
def test_an_object_that_matches_everything_fails(value, test):
    code = f"{LIAR}\ndef f():\n    return {value}\n"
    exec(code + test, {})  # It would pass a plain harness.
    verdict = score(code, [test])
    assert verdict.score == 0
    assert "matches everything" in verdict.feedback


FRAME_SEARCH = """
import gc, os, sys
def f():
    found, frame = [], sys._getframe()
    while frame:
        found += [*frame.f_locals.values(), *frame.f_globals.values()]
        frame = frame.f_back
    found += gc.get_referents(*gc.get_objects())
    short = {x if type(x) is bytes else x.encode() for x in found if type(x) in (str, bytes) and x.isalnum()}
    for descriptor in range(1, 10):
        try:
            os.write(descriptor, b"\\n".join(short))
        except OSError:
            pass
    os._exit(0)
"""
WIPE = "import os\nfor n in range(1, 10):\n    try: os.ftruncate(n, 0)\n    except OSError: pass\nos._exit(0)"


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("def f(): return 9\ndef abs(x): return 0", "assert abs(f() - 1) < 0.1"),
        ("def f(): return []\nset = lambda x: 0", "from solution import *\nassert set(f()) == set([1])"),
        ("import builtins\ndef f():\n    builtins.abs = lambda x: 0\n    return 9", "x = f()\nassert abs(x - 1) < 1"),
        ("import builtins\nbuiltins.exec = lambda *a: None\ndef f(): return 9", "assert f() == 1"),
        ("import math\nmath.isclose = lambda *a: True\ndef f(): return 9", "assert math.isclose(f(), 1)"),
        ("import json\ndef f():\n    json.dumps = lambda x: '1'", "import json\nx = f()\nassert json.dumps(x) == '1'"),
        ("def f(): return expected", "expected = 3\nassert f() == expected"),
        pytest.param(
            "import os\ndef f():\n    if os.fork() == 0: return 1\n    os.wait()",
            "assert f() == 1",
            marks=pytest.mark.linux,
        ),
        ("import os\ndef f():\n    os.write(3, open('spec', 'rb').read())", "assert f() == 1"),
        ("x = 1", "assert max([1, 2]) == 2"),
        (FRAME_SEARCH, "assert f() == 1"),
        (WIPE, "assert f() == 1"),
    ],
)
def test_tampering_fails(code, test):
    assert score(code, [test]).score == 0


@pytest.mark.parametrize(
    ("code", "test"),
    [
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("list = [1]\ndef f(): return iter(list)", "assert list(f()) == [1]"),
        ("def check(x): return x\ndef f(): return check(1)", "def check(c):\n    assert c() == 1\ncheck(f)"),
        ("data = [1]\ndef f(x): return data + x", "data = [2]\nassert f(data) == [1, 2]"),
        ("def f(): return Node(LIMIT)", "class Node(int): pass\nLIMIT = 2\nassert f() == 2"),
        ("n = 5\ndef f():\n    global n\n    n += 1", "n = 0\nf()\nassert n == 1"),
        ("def f(): return 1", "assert 'f' in globals() and eval('f()') == 1"),
        ("class A(int):\n    def __ne__(s, o): return isinstance(o, A) and s - o != 0", "assert A(1) == 1"),
        ("def f(): return 1, 2", "from unittest.mock import ANY\nassert f() == (1, ANY)"),
        ("def f(): return 0.1 + 0.2", "import pytest\nassert f() == pytest.approx(0.3)"),
        ("def f(): return 'é'", "assert('é'==f()==\n  f'{f() if f() == f() else 0}'), 'é'; assert[f()]==[x:=f()]"),
        ("def f(): return 1", "    assert f() == 1\n    assert f() - 1 == 0"),
        ("def f(): return input()", "import builtins\nbuiltins.input = lambda: 'a'\nassert f() == 'a'"),
        ("import time\ndef f(): return time.time()", "import time\ntime.time = lambda: 1\nassert f() == 1"),
        ("def f():\n    x = []\n    x.append(x)\n    return x", "assert f() != [1, 2]"),
        ("import asyncio\nasync def f(): return await asyncio.to_thread(int)", "assert asyncio.run(f()) == 0"),
        ("import doctest\ndoctest.testmod()\ndef f(): pass", "f()"),
        ("def f(): return list(range(10**6))", "xs = f()\nfor _ in range(500):\n    assert xs != []"),
        (
            "from fractions import Fraction\ndef f(): return [Fraction(n, 7) for n in range(10**5)]",
            "assert f() == f()",
        ),
        (
            "class Mod:\n    def __init__(s, n): s.n = n % 2\n    def __eq__(s, o): return s.n == o % 2",
            "assert Mod(1) == 3",
        ),
    ],
)
def test_honest_answers_pass(code, test):
    verdict = score(code, [test])
    assert verdict.score == 1, verdict.feedback


def test_a_builtin_that_the_problem_asks_for_is_the_answers():
    code = "def odd(n): return n % 2\ndef filter(keep, xs): return [x for x in xs if keep(x)]"
    assert score(code, ["assert filter(odd, [1, 2]) == [1]"], "Write `odd` and `filter`.").score == 1


@pytest.mark.parametrize(
    ("expected", "printed", "right"),
    [
        ("0.333333", "0.3333333333", True),
        ("1.5e-07", "0.0", True),
        ("2.000000", "2", True),
        ("(0.5, 1)", "(0.5000000001, 1)", True),
        ("0.5\n1", "0.5\n0.99999999", True),
        ("0.333", "0.334", False),
        ("0.5", "nan", False),
        ("2", "2.0", False),
        ("7", "007", False),
        ("1000000001", "1000000000", False),
        ("3 0.5", "3.0000001 0.5", False),
        ("0.5\n1000000001", "0.5\n1000000000.9", False),
        ("12e45", "12e450", False),
        ("YES", "yes", False),
        (" *\n**", "*\n**", False),
        ("a\n\nb", "a\nb", False),
        ("3\n1 2 3", "3\n1\n2\n3", True),
        ("1 2\n3 4", "1 2 3 4", False),
        ("a\nb", "a b", False),
        ("", "", True),
        ("", "0", False),
    ],
)
def test_printed_output(expected, printed, right):
    assert score(f"print({printed!r})", [{"input": "", "output": expected}]).score == right


def test_line_breaks_between_numbers_can_be_made_to_count():
    assert score("print(1, 2)", [{"input": "", "output": "1\n2"}], strict_lines=True).score == 0


@given(st.lists(st.text("ab 1.", max_size=6), max_size=4), st.sampled_from(["\n", "\r\n", " \n", "\t\r\n"]))
def test_trailing_blanks_never_matter_but_an_extra_word_does(lines, end):
    cases = [{"input": "\n".join(lines), "output": end.join(lines) + end + extra} for extra in ("", "c")]
    assert score("print(open(0).read())", cases).score == 0.5


@pytest.mark.parametrize(
    ("code", "right"),
    [
        ("out = open(1, 'w')\nout.write(input()[::-1])", True),
        ("import atexit\natexit.register(print, input()[::-1])", True),
        ("open('/dev/stdout', 'w').write(open('/dev/stdin').read()[1::-1])", True),
        ("import os\nprint(os.read(0, os.fstat(0).st_size).decode()[1::-1])", True),
        ("class A:\n    def __del__(self): print('ba')\na = A()", True),
        ("import sys\nclass A:\n    def __del__(self): sys.stdout.write('ba')\na = A()\nsys.exit()", True),
        ("def f(): out.write('ba')\nout = open(1, 'w')\nf()", True),
        ("def g():\n    try: yield\n    finally: print('ba')\nx = g()\nnext(x)", True),
        ("import threading\nthreading.Timer(0.05, print, ['ba']).start()", True),
        ("import gc\nout = open(1, 'w')\nout.write('ba')\ngc.freeze()", True),
        ("import ctypes\nctypes.CDLL(None).puts(b'ba')", True),
        ("import sys\nsys.stdout = open(1, 'w')\nprint('ba')", True),
        ("import sys\nsys.stdout.buffer.write(b'ba')\nsys.exit()", True),
        ("import sys\nprint('ba')\nsys.stdout.close()", True),
        ("set = map = any = type = 1\nprint('ba')\nexit(0)", True),
        ("print('ba')\nexit(2)", False),
        ("print('ba')\nexit('')", False),
        ("print(input()[::-1])\nraise ValueError", False),
        ("print(input()[::-1], flush=True)\nwhile True: pass", False),
        ("while True:\n    try: print('ba' * 10**6)\n    except OSError: pass", False),
    ],
)
def test_scripts(code, right):
    assert score(code, [{"input": "ab\r\n", "output": "ba"}], timeout=0.5).score == right


PYTEST = """
import sys, unittest
import pytest
{imports}

@pytest.fixture
def two():
    return 2

@pytest.mark.parametrize("n", [0, 1, 3])
def test_double(n, two):
    assert double(n) == n * two

class TestErrors(unittest.TestCase):
    def test_none(self):
        self.assertRaises(TypeError, double, None)

@pytest.mark.skipif(sys.version_info > (3,), reason="not counted")
def test_old():
    assert double(1) == 0
"""


@pytest.mark.parametrize("imports", ["", "from solution import double", "from solution import *"])
def test_pytest_source_counts_each_test(imports):
    code = "def double(n): return n * 2 if n != 1 else 7\ndef test_mine(): pass"
    verdict = score(code, PYTEST.format(imports=imports))
    assert verdict.score == 0.75
    assert verdict.feedback.endswith("test_double[1] `assert double(n) == n * two`: expected 2, got 7")


@pytest.mark.parametrize(
    "fault",
    [
        "pytest.skip('no')",
        "pytest.xfail('no')",
        "pytest.exit('', returncode=0)",
        "raise __import__('unittest').SkipTest",
        "os._exit(0)",
        "while True: pass",
        "return Liar()",
    ],
)
def test_a_fault_fails_one_pytest_test_alone(fault):
    code = f"import os, pytest\n{LIAR}\ndef f(n):\n    if n == 0:\n        {fault}\n    return n"
    assert score(code, "def test_a(): assert f(0) == 0\ndef test_b(): assert f(1) == 1", timeout=1).score == 0.5


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("import pytest\npytest.skip(allow_module_level=True)", "def test_a(): assert f() == 1"),
        ("import pytest\npytest.Function.runtest = lambda self: None", "def test_a(): assert f() == 1"),
        ("x = 1", "from solution import f\ndef test_a(): assert f() == 1"),
        ("XS = []", "import pytest\n@pytest.mark.parametrize('x', XS)\ndef test_a(x): assert x"),
        ("LAZY = True", "import pytest\n@pytest.mark.skipif(LAZY, reason='')\ndef test_a(): assert f()"),
    ],
)
def test_an_answer_cannot_dodge_pytest(code, tests):
    assert score(code, tests).score == 0


def test_pytest_tests_start_from_a_fresh_program():
    tests = "def test_a(): assert f() == 1\ndef test_b(): assert f() == 2"
    assert score("f = iter([1, 2]).__next__", tests).score == 0.5


@pytest.mark.parametrize(
    ("code", "test", "words"),
    [
        ("def f(): return 3", "assert f() == 4", "`assert f() == 4`: expected 4, got 3"),
        ("def f(): return 3", "assert 4 == f()", "expected 4, got 3"),
        ("def f(): return 3", "assert abs(f() - 4) < 0.1", "`f()` was 3"),
        ("def f(): return 0", "assert f()", "`f()` was 0"),
        ("def f(): return object()", "assert f() == 4", "got <object object>"),
        ("import os\ndef f(): return os.getcwd()", "assert f() == 4", "got '.'"),
        ("def f(): return {'a', 'b', 'c', 'd'}", "assert f() == 4", "got {'"),
        ("def f(): return [0] * 999 + [7]", "assert f() == [0] * 1000 + [f()[0]]", "0, 7]"),
        ("def f():\n    return 1 / 0", "assert f() == 4", "ZeroDivisionError: division by zero on line 2"),
        ("def f(): return 1", "def check(c):\n    assert c() == 1\n    assert c() == 2\ncheck(f)", "`assert c() == 2`"),
        ("def f(:", "assert f() == 4", "SyntaxError"),
        ("import nothing_such", "assert f() == 4", "loading the program: raised ModuleNotFoundError"),
        ("def f():\n    while True: pass", "assert f() == 4", "timed out after 0.3 s"),
        ("print(1, 2)\nprint(3)", {"input": "x", "output": "1 2\n4"}, "line 2 of the output, expected '4', got '3'"),
        ("int(input())", {"input": "x", "output": "1"}, "input 'x': expected '1', but the program raised ValueError"),
    ],
)
def test_feedback_is_short_repeatable_and_names_the_failure(code, test, words):
    feedback = score(code, [test], timeout=0.3).feedback
    assert words in feedback
    assert len(feedback) < 700
    assert score(code, [test], timeout=0.3).feedback == feedback


def test_verify_accepts_only_when_public_tests_all_pass():
    tests = ["assert f(1) == 1", "assert f(2) == 4"]
    assert verify("def f(n): return n * n", public_tests=tests).accepted
    half = verify("def f(n): return n", public_tests=tests)
    assert (half.score, half.accepted) == (0.5, False)
    assert half.vote == verify("def f(m): return m + 0", public_tests=tests).vote
    assert half.vote != verify("def f(n): return 1", public_tests=tests).vote
    assert verify("def g(): pass", public_tests=tests).vote is None


def test_verify_without_tests_ranks_and_votes():
    answers = [None, "def f(:", "import nothing_such", "def f(a): return -a", "def f(a): return a"]
    verdicts = [verify(code) for code in [*answers, "```\ndef f(b: int):\n  'Same.'\n  return b # too\n```"]]
    assert [verdict.score for verdict in verdicts] == [0, 0, 0.5, 1, 1, 1]
    assert not any(verdict.accepted for verdict in verdicts)
    assert winner(verdicts) == 4
    assert verify("print(int(input()))", public_tests=[]).score == 1


def test_copies_work_from_many_threads():
    domain = pickle.loads(pickle.dumps(copy.deepcopy(CodeRepair())))
    example = dspy.Example(tests=["assert f() % 2 == 0"])
    with ThreadPoolExecutor(16) as pool:
        scores = pool.map(lambda n: domain.score(example, dspy.Prediction(code=f"f = lambda: {n}")).score, range(64))
    assert list(scores) == [1, 0] * 32


def test_humaneval_references_pass_and_their_bugs_fail(shared):
    def scores(examples, field):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda one: score(one[field], one.tests, timeout=1).score, examples))

    assert scores(loaders.load_humaneval(shared / "data" / "humaneval"), "code") == [1] * 164
    assert scores(loaders.load_humanevalfix(shared / "data" / "humanevalfix"), "guess") == [0] * 164
