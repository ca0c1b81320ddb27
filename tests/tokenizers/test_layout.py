import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrainer.errors import UserError
from raytrainer.tokenizers.codec import SEPARATOR_LEVEL, CodecLayout

layouts = st.builds(
    CodecLayout,
    st.lists(st.integers(1, 8), min_size=1, max_size=5).map(tuple),
    st.integers(2, 5000),
    st.integers(1, 9),
)


def test_the_numbers_of_snac():
    three, four = CodecLayout((1, 2, 4), 4096), CodecLayout((1, 2, 4, 8), 4096)
    assert (three.group_tokens, three.vocab_size) == (7, 12292)
    assert (four.group_tokens, four.vocab_size, four.chunk_tokens) == (15, 16389, 2161)
    assert (four.separator, four.offsets) == (4097, (0, 4099, 8196, 12293))
    assert three.flatten(np.arange(7)[None]).tolist() == [4097, 0, 4100, 4101, 8199, 8200, 8201, 8202]


@settings(derandomize=True, deadline=None, database=None)
@given(layouts, st.integers(0, 30), st.integers(0, 2**32))
def test_flatten_and_unflatten_are_inverse(layout, groups, seed):
    codes = np.random.default_rng(seed).integers(layout.codebook_size, size=(groups, layout.group_tokens))
    tokens = layout.flatten(codes)
    assert len(tokens) == layout.token_count(groups)
    np.testing.assert_array_equal(layout.unflatten(tokens), codes)


@settings(derandomize=True, deadline=None, database=None)
@given(layouts, st.integers(0, 200), st.integers(0, 2**32))
def test_any_allowed_tokens_unflatten_wherever_they_stop(layout, length, seed):
    random = np.random.default_rng(seed)
    allowed = [layout.ids_of(level) for level in layout.levels_at(np.arange(length))]
    tokens = np.array([random.integers(ids.start, ids.stop) for ids in allowed], np.int16)
    again = layout.flatten(layout.unflatten(tokens))
    np.testing.assert_array_equal(again, tokens[: len(again)])
    assert length - len(again) <= layout.group_tokens


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(layouts)
def test_levels_share_no_id(layout):
    ids = [token for level in range(SEPARATOR_LEVEL, layout.levels) for token in layout.ids_of(level)]
    assert len(set(ids)) == len(ids)
    assert max(ids) == layout.vocab_size - 1


def test_what_does_not_fit_is_named():
    layout = CodecLayout((1, 2), 8, chunk_groups=2)
    tokens = layout.flatten(np.zeros((4, 3), int))
    tokens[9] = 0
    with pytest.raises(UserError, match=r"val\.npy has 0 at position 9, where 11 to 18 belongs"):
        layout.check_tokens(tokens, "val.npy")
    with pytest.raises(UserError, match="the separator 9"):
        layout.unflatten(tokens[1:])
    with pytest.raises(UserError, match="outside 0 to 7"):
        layout.flatten(np.full((1, 3), 8))
    with pytest.raises(UserError, match=r"\(frames, 3\)"):
        layout.flatten(np.zeros((3, 4), int))
