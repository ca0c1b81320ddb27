import numpy as np
import pytest

from raytrainer.tokenizers.codec import Codec, CodecLayout


class Smoothing(Codec):
    """A codec as a user would write it. Both of its directions read beyond a group."""

    kind = "smoothing"
    sample_rate, group_samples, layout = 8000, 4, CodecLayout((4,), 256)
    context_groups = 2

    def __init__(self, piece_groups):
        self.piece_groups = piece_groups

    def encode_piece(self, sound):
        return (np.convolve(sound, np.ones(5) / 5)[2:-2] * 127 + 128).astype(int).reshape(-1, 4)

    def decode_piece(self, codes, seed, lead):
        return np.convolve((codes.ravel() - 128) / 127, np.ones(3) / 3)[1:-1]

    def files(self):
        return {}

    @classmethod
    def from_files(cls, files):
        return cls(256)


@pytest.mark.parametrize("piece_groups", [1, 3, 8])
@pytest.mark.parametrize("length", [0, 1, 4, 32, 39, 40, 41, 333])
def test_pieces_give_the_same_as_the_whole(length, piece_groups):
    sound = np.random.default_rng(0).uniform(-1, 1, length).astype(np.float32)
    whole, pieces = Smoothing(1000), Smoothing(piece_groups)
    codes = pieces.encode(np.array_split(sound, 7))
    assert codes.shape == (whole.groups_in(length), 4)
    np.testing.assert_array_equal(codes, whole.encode(sound))
    np.testing.assert_allclose(pieces.decode(codes), whole.decode(codes), atol=1e-6)
    assert len(pieces.decode(codes, samples=length)) == length


def test_pieces_that_disagree_are_faded_together():
    class Drifting(Smoothing):
        group_samples = 512

        def decode_piece(self, codes, seed, lead):
            return np.full(len(codes) * 512, np.random.default_rng(seed).uniform(-1, 1))

    sound = Drifting(4).decode(np.zeros((40, 4), int))
    assert np.ptp(sound) > 0.5
    assert np.abs(np.diff(sound)).max() < 0.01
