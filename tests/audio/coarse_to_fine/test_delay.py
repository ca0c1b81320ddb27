import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from raytrainer.audio.delay_pattern import NO_CODE, delay, undelay

CODES = arrays(np.int32, array_shapes(min_dims=2, max_dims=3, max_side=9), elements=st.integers(0, 1023))


@given(CODES, st.integers(0, 7))
def test_delay_and_undelay_are_inverse(codes, lag):
    steps = delay(codes, lag)
    assert np.array_equal(undelay(steps, lag), codes)
    assert np.array_equal(delay(undelay(steps, lag), lag), steps)
    assert (steps != NO_CODE).sum() == codes.size


def test_each_codebook_lags_the_one_before():
    _ = NO_CODE
    steps = delay(np.array([[1, 2, 3], [4, 5, 6]]), 2)
    assert steps.T.tolist() == [[1, 4, _, _, _, _], [_, _, 2, 5, _, _], [_, _, _, _, 3, 6]]
