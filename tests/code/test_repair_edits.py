"""How an answer goes into a file, and how the change becomes a diff. No test of a project is run here."""

import argparse
import inspect
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_domains.code import Patch
from aupair_domains.code.project.source import FUNCTIONS, Source
from aupair_domains.code.project.splice import find_answer, splice

FILE = '''"""Shapes."""
import math

SIDES = 4  # of a square


class Box(Base):
    @property
    def size(self):
        """The size.

        In metres.
        """
        # Cached.
        unit = 'm'  # SI
        return self._size + 1

    @size.setter
    def size(self, value):
        self._size = value

    def text(self):
        head = """a
  b
"""
        return head + "x"


def text(box):
    def inner(x):
        return x - 1

    return inner(box.size)
'''
SIZE = ("self._size + 1", "self._size")
GETTER = 'def size(self):\n    unit = "m"\n    return self._size'


def spliced(reply, file=FILE, shown=("Box.size", "text")):
    source = Source(file)
    return splice(source, find_answer(reply), [part for part in source.parts if part.title in shown], (), decorate=True)


@pytest.mark.parametrize(
    ("reply", "change"),
    [
        (GETTER, SIZE),
        (GETTER.replace("    ", "  "), SIZE),
        (textwrap.indent("@property\n" + GETTER, "    ").strip(), SIZE),
        (f"Try:\n```python\nclass Box:\n{textwrap.indent(GETTER, '    ')}\n\n    def text(self): ...\n```", SIZE),
        (f"from shapes import Box\nimport os\n{GETTER}\nbox = Box()\nprint(box.size)\ndef test_a(): assert 1", SIZE),
        (FILE.replace(*SIZE), SIZE),
        ("@size.setter\ndef size(self, value):\n    self._size = +value", ("= value", "= +value")),
        ('def text(self):\n    head = """a\n  b\n"""\n    return head', (' + "x"', "")),
        ("def text(box):\n    def inner(x):\n        return x\n    return inner(box.size)", ("x - 1", "x")),
        ("def inner(x):\n    return x", ("x - 1", "x")),
        ("SIDES = 5  # of a square", ("= 4", "= 5")),
        ("class Box(Other):\n    pass", ("Base", "Other")),
    ],
)
@pytest.mark.parametrize("style", [("", ""), ("\n", "\r\n"), ("    ", "\t")], ids=["plain", "crlf", "tabs"])
def test_only_what_is_meant_to_change_does(reply, change, style):
    assert spliced(reply, FILE.replace(*style).rstrip()) == FILE.replace(*change).replace(*style).rstrip()


def test_new_imports_helpers_and_methods_find_their_places():
    reply = "import os, math\ndef _cwd():\n  return os.getcwd()\ndef text(box):\n  return _cwd()\n"
    reply += "class Box:\n  def __len__(self):\n    return 1"
    expected = FILE.replace("import math\n", "import math\nimport os, math\n").partition("\n\n\ndef text(box)")[0]
    expected += "\n\n    def __len__(self):\n        return 1\n\n\ndef _cwd():\n    return os.getcwd()\n\n\n"
    assert spliced(reply) == expected + "def text(box):\n    return _cwd()\n"


def test_doctests_are_not_the_answers_to_change():
    file = 'def f():\n    """\n    >>> f()\n    1\n    """\n    return 2\n'
    assert spliced(file.replace("1", "2"), file) == file


REAL = Source(inspect.getsource(argparse))


@given(st.sampled_from([part for part in REAL.parts if isinstance(part.node, FUNCTIONS)]), st.booleans())
def test_a_real_function_that_comes_back_with_one_new_line_changes_only_by_it(part, flush):
    line = REAL.lines[part.node.body[-1].lineno - 1][: part.node.body[-1].col_offset] + "marker = 1\n"
    answer = REAL.text(part) + line
    result = splice(REAL, find_answer(textwrap.dedent(answer) if flush else answer), [part], (), decorate=True)
    assert result == "".join([*REAL.lines[: part.end], line, *REAL.lines[part.end :]])


CONTENT = st.lists(st.sampled_from([b"a", b"\xe9", b"\n", b"\r\n", b"\r", b"\x0c", b"-- x\n"]), min_size=1).map(
    b"".join
)


@given(CONTENT, CONTENT, st.sampled_from(["a.py", "a b.py", 'é"\\.py']))
def test_git_turns_the_old_content_into_the_new(before, after, name):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(before)
        diff = Patch(path, name, before, after := after + b"b" * (after == before)).diff
        subprocess.run(["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"], input=diff, cwd=folder)
        assert path.read_bytes() == after
