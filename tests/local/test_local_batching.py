import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.errors import SetupError
from aupair_dspy.local.weights import converted, full_name

pytest.importorskip("onnxruntime", reason="The local extra is not installed.")
from aupair_dspy.local.decoder import Decoder
from aupair_dspy.local.row import loop_length


@pytest.fixture(scope="module")
def folder():
    try:
        return converted(full_name("135M"))
    except SetupError as error:
        pytest.skip(str(error))


def start(decoder, tokens, room=100):
    """Start a row, and return the tokens that it has yet to read."""
    assert decoder.make_room(room)
    return tokens[decoder.add(tokens) :]


def test_a_row_reads_the_same_alone_as_with_a_remembered_prefix_in_a_changing_batch(folder):
    tokens = list(range(1000, 1021))
    alone = Decoder(folder, 1)
    expected = [alone.step([token])[0] for token in [*start(alone, tokens), 7, 8, 9]]

    crowd = Decoder(folder, 1)
    start(crowd, [*tokens[:-1], 5])
    [last] = start(crowd, tokens)
    found = [crowd.step([5, last])[1]]
    crowd.remove(0)  # The row moves to the first slot.
    found.append(crowd.step([7])[0])
    start(crowd, list(range(2000, 2009)), room=600)  # The state is made anew, with more room.
    found += [crowd.step([token, 3])[0] for token in (8, 9)]
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_equal_tokens_after_another_prefix_are_not_taken_from_memory(folder):
    tokens = list(range(1000, 1013))
    used, new = Decoder(folder, 1), Decoder(folder, 1)
    start(used, [5, *tokens[1:]])
    used.remove(0)
    np.testing.assert_allclose(used.step(start(used, tokens)), new.step(start(new, tokens)), atol=1e-3)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 100))
def test_a_runaway_is_caught(start, period):
    assert loop_length(start + list(range(100, 100 + period)) * max(3, 48 // period + 1)) >= 2 * period


def test_modest_repetition_is_not_a_runaway():
    assert loop_length([1, 2, 3] * 10) == 0
    assert loop_length(list(range(60)) * 2) == 0
