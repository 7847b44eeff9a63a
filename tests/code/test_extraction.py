"""Finding the program in a reply."""

import dspy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aupair_domains.code import CodeRepair

RIGHT, WRONG = "def f(n):\n    return 2 * n\n", "def f(n):\n    return n\n"


def extract(reply):
    return CodeRepair().extract(dspy.Prediction(code=reply))["code"]


def fence(code, language="python"):
    return f"```{language}\n{code}```\n"


def passes(reply, test):
    return CodeRepair().score(dspy.Example(tests=[test]), dspy.Prediction(code=reply)).score == 1


@pytest.mark.parametrize(
    "reply",
    [
        f"{fence(WRONG)}Wait, that's wrong:\n{fence(RIGHT)}",
        f"Your code:\n{fence(WRONG)}The previous version is off. Try this:\n{fence(RIGHT, '')}",
        f"{fence(RIGHT)}For comparison, the original code was:\n{fence(WRONG)}",
        fence("import nothing_such\n" + WRONG + "print(1 / 0)\n") + fence(RIGHT),
        fence("def f(n)\n") + fence(RIGHT),
        fence(WRONG + "n = int(input())\nprint(f(n))\n") + "Fix f:\n" + fence(RIGHT),
        fence("t = {}\nt[2] = 0\ndef f(n): return t[n]\n") + fence("t = {2: 4}\ndef f(n): return t[n]\n"),
        fence("t = []\nfor i in range(9):\n    t.append(2 * i)\n" + WRONG) + fence("def f(n): return t[n]\n"),
        fence(WRONG + "r = f(1) / 0\n") + fence("def f(n):\n    r = 2 * n\n    return r\n"),
        fence("from math import *\n" + WRONG) + fence("def f(n): return floor(2 * n)\n"),
        fence(RIGHT) + "The signature is:\n" + fence("def f(n): ...\n"),
        fence(RIGHT) + "The key line:\n" + fence("return 2 * n\n"),
        fence(RIGHT) + fence("def test_f():\n    assert f(1) == 3\ntest_f()\n"),
        fence(RIGHT) + fence(">>> f(2)\n4\n"),
        fence(RIGHT) + fence("print(f(int(input())))\n"),
        fence(RIGHT) + fence("def main():\n    print(f(int(input())))\nmain()\n"),
        fence("import math\n") + fence("K = 2\n") + fence("def f(n): return math.floor(K * n)\n"),
        fence("K = 2\ndef g(n): return K * n\n") + fence("def f(n): return g(n)\n"),
        fence("def g(n): return n\ndef f(n): return g(n)\n") + "Oops:\n" + fence("def g(n): return 2 * n\n"),
        fence("K = 1\ndef f(n): return K * n\n") + "Correction:\n" + fence("K = 2\n"),
        fence("class A: k = 1\nclass B(A): pass\ndef f(n): return B.k * n\n") + fence("class A: k = 2\n"),
        fence("def f(n):\n    '''\n```python\nf(1)\n```\n    '''\n    return 2 * n\n"),
        f"Here's the code: ```python\n{RIGHT.strip()}```",
        "1. Define it:\n   ```py\n   def f(n):\n       return 2 * n\n   ```\n2. Done.",
        f"~~~Python3\n{RIGHT}~~~".replace("\n", "\r\n"),
        f"````markdown\n{fence(RIGHT)}````",
        f"{RIGHT}```\nThat doubles it.",
        f"```python\n{RIGHT}\nThat doubles it.",
        f"```python\n{WRONG}\n```python\n{RIGHT}```",
        f"Sure! Here's the function:\n\n{RIGHT}\nf(n) returns twice the number.\n- It's quick.",
        f"First try:\n{WRONG}\nNo, that is wrong. Better:\n{RIGHT}",
        f"Solution\n\n{RIGHT}\nDone\n",
        f"<think>\n{fence('def f(n): return g(n)' + chr(10))}</think>\n{RIGHT}",
        f"<code>\n{RIGHT}</code>",
        "`def f(n): return 2 * n`",
        "Use `def f(n): return 2 * n` for that.",
        "```python def f(n): return 2 * n```",
        "    def f(n):\n        return 2 * n",
        "\ufeff" + RIGHT,
        dspy.Code(code=RIGHT),
    ],
)
def test_the_program_is_found(reply):
    assert passes(reply, "assert f(2) == 4"), extract(reply)
    assert extract(extract(reply)) == extract(reply)


@pytest.mark.parametrize(
    "reply",
    [
        f"{fence(RIGHT)}Actually:\n{fence(WRONG)}",
        RIGHT + "def g(:\n    pass\n",
        "Here:\n" + RIGHT + "def g(:\n    pass\n",
        None,
        4,
        "I cannot help with that.",
        "x = '\ud800'",
        "\0",
        "-" * 100_000 + "1",
        "```\n" * 100_000,
        "a b\n" * 200_000,
        "#" * 2_000_000,
    ],
    ids=lambda reply: ascii(reply)[:30],
)
def test_what_holds_no_right_program_fails(reply):
    assert not passes(reply, "assert f(2) == 4")


@pytest.mark.parametrize(
    "reply",
    [
        fence("print(input())\n") + "Oops.\n" + fence("print(2 * int(input()))\n") + fence("4\n", ""),
        fence(RIGHT) + fence("print(f(int(input())))\n"),
        fence(WRONG + "n = int(input())\nprint(f(n))\n") + "Fix f:\n" + fence(RIGHT),
        fence(WRONG + "print(f(int(input())))\n") + fence(RIGHT + "print(f(int(input())))\n"),
        fence("def main():\n    print(input())\nmain()\n") + fence("def main():\n    print(2 * int(input()))\n"),
        fence("def main():\n    print(input())\nmain()\n") + fence("print(2 * int(input()))\n"),
        fence("n = int(input())\nprint(n)\n") + fence("def main():\n    n = int(input())\n    print(2 * n)\nmain()\n"),
        fence("print(3)\n") + "I mean:\n" + fence("print(4)\n"),
        "Read it and double it.\nn = int(input())\nprint(2 * n)\nThat is all.",
    ],
)
def test_a_script_is_found(reply):
    assert passes(reply, {"input": "2", "output": "4"}), extract(reply)


PIECES = [
    "```",
    "```python",
    "~~~",
    '"""',
    RIGHT,
    WRONG,
    "  x = 1",
    "Some prose.",
    "print(input())",
    "def g(:",
    "`",
    "",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=10).map("\n".join))
def test_extraction_is_idempotent(reply):
    assert extract(extract(reply)) == extract(reply)


@given(st.text())
def test_a_program_is_left_as_it_is(text):
    program = f"def f():\n    return {text!r}\n"
    assert extract(program) == program
    assert extract(f"Here it is:\n{fence(program)}Enjoy!") == program
