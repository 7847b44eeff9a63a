import random

from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.report.diff import diff
from aupair_dspy.report.grid import MOST_COLUMNS, Grid
from aupair_dspy.report.text import dollars, visible

texts = st.lists(st.text("ab (\t\r\u2028é", max_size=8), max_size=12).map("\n".join)
rows = st.lists(
    st.dictionaries(st.integers(0, 7), st.sampled_from([0.0, 0.5, 1.0]), min_size=1), min_size=1, max_size=5
)


def side(lines, kind):
    return "\n".join("".join(text for text, _ in line.pieces) for line in lines if line.kind in ("same", kind))


def marked(lines):
    return [text for line in lines for text, mark in line.pieces if mark]


@given(texts, texts)
def test_a_diff_holds_both_texts(old, new):
    lines = diff(old, new)
    assert (side(lines, "old"), side(lines, "new")) == (old, new)


def test_one_change_deep_in_a_long_answer_is_what_shows():
    for joint in ("\n", " "):
        words = [f"x = word{number}" for number in range(20_000)]
        lines = diff(joint.join(words), joint.join([*words[:15_000], "x = other", *words[15_001:]]))
        assert marked(lines) == ["word15000", "other"]
        assert len(side(lines, "new")) < 6000


def test_a_small_change_on_every_line_is_marked_on_every_line():
    old, new = ("\n".join(f"total = values[{(step * k) % 99 + step * 100}] + 1" for k in range(30)) for step in (3, 7))
    assert len(found := marked(diff(old, new))) == 60
    assert all(text.isdigit() for text in found)


def test_a_long_rewrite_shows_some_of_both_sides():
    draw = random.Random(0)
    old, new = ("\n".join(f"{draw.random()} " * 40 for _ in range(3000)) for _ in range(2))
    lines = diff(old, new)
    assert {line.kind for line in lines} == {"old", "new", "gap"}
    assert sum(len(text) for line in lines for text, _ in line.pieces) < 20_000


@given(rows)
def test_the_map_draws_each_measured_cell_and_no_other(scores):
    drawn, columns = Grid([""] * len(scores), list("01234567"), scores, len(scores)).drawn()
    kinds = {0.0: {"zero"}, 0.5: {"part"}, 1.0: {"right", "first"}}
    firsts = []
    for row, measured in zip(drawn, scores, strict=True):
        cells = {int(columns[at]): kind for kind, start, length in row.spans for at in range(start, start + length)}
        assert cells.keys() == measured.keys()
        assert all(kind in kinds[measured[column]] for column, kind in cells.items())
        firsts += [at for kind, start, length in row.spans if kind == "first" for at in range(start, start + length)]
    assert firsts == list(range(len({column for row in scores for column in row if row[column] == 1})))


def test_a_wide_map_is_thinned_in_proportion():
    scores = {column: float(column % 4 == 0) for column in range(4000)}
    (row,), columns = Grid([""], [""] * 4000, [scores], 1).drawn()
    assert len(columns) == MOST_COLUMNS
    assert row.spans[0] == ("first", 0, MOST_COLUMNS // 4)
    assert (row.right, row.measured) == (1000, 4000)


def test_alone_tells_a_rivals_miss_from_its_absence():
    grid = Grid("xyz", "abcd", [{0: 1, 1: 1, 2: 1, 3: 0}, {0: 1, 1: 0}, {1: 1, 2: 1}], chosen=2)
    assert grid.alone(0) == ({"b": 1}, {"c": 1})


def test_small_prices_keep_their_digits():
    assert [dollars(a) for a in (None, 0, 0.00001234, 0.5, 1234.5)] == [
        "unknown",
        "$0",
        "$0.000012",
        "$0.50",
        "$1,234.50",
    ]


def test_unseen_characters_are_spelt_out():
    assert visible("a\x00\x1b[0m\u202e\ud83d\n\té👩\u200d🔬") == "a\\x00\\x1b[0m\\u202e\\ud83d\n\té👩\u200d🔬"
