from dataclasses import asdict

from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.local.runner import Job
from aupair_dspy.local.worker import Row, loop_length, next_batch


def row(length, temperature=0.0):
    return Row(asdict(Job((), temperature=temperature)), ["x"] * length, 10)


@given(st.lists(st.builds(row, st.integers(1, 120) | st.integers(1, 8000), st.sampled_from([0.0, 1.0])), min_size=1))
def test_a_batch_holds_the_oldest_row_and_only_rows_like_it(waiting):
    batch = next_batch(waiting)
    lengths = [len(each.prompt) for each in batch]
    assert batch[0] is waiting[0]
    assert len({each.job["temperature"] for each in batch}) == 1
    assert max(lengths) - min(lengths) <= 48
    assert len(batch) == 1 or len(batch) * lengths[0] <= 2000


def test_rows_that_can_share_a_batch_do():
    waiting = [row(100), row(60), row(110, 1.0), row(130), row(140), row(400)]
    assert [len(each.prompt) for each in next_batch(waiting)] == [100, 130, 140]


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 100))
def test_a_runaway_is_caught(start, period):
    assert loop_length(start + list(range(100, 100 + period)) * max(3, 48 // period + 1)) >= 2 * period


def test_modest_repetition_is_not_a_runaway():
    assert loop_length([1, 2, 3] * 10) == 0
    assert loop_length(list(range(60)) * 2) == 0
