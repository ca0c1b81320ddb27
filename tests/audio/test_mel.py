import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from raytrainer.audio.codecs.mel import MelCodec, MelSettings
from raytrainer.audio.spectrum import MelSpectrum, log_mel_error
from raytrainer.errors import UserError
from raytrainer.tokenizers.registry import pack_tokenizer, unpack_tokenizer

SMALL = MelSettings(codebook_size=64, fit_rounds=1)


@pytest.fixture(scope="module")
def codec(melody):
    return MelCodec.fit([melody(6, seed=seed) for seed in (1, 2)], SMALL)


@pytest.mark.parametrize("hop", [240, 512])
def test_the_stft_inverts(melody, hop):
    spectrum, sound = MelSpectrum(24_000, hop=hop), torch.tensor(melody(1)[: 20 * hop])
    torch.testing.assert_close(spectrum.istft(spectrum.stft(sound)), sound)


def test_the_error_is_in_decibels(melody):
    assert log_mel_error(melody(1), melody(1) * 10 ** (3 / 20), 24_000) == pytest.approx(3, abs=0.01)


@pytest.mark.slow
def test_a_new_tune_comes_back(codec, melody):
    sound = melody(2.01)
    rebuilt = codec.decode(codec.encode(sound), samples=len(sound))
    assert round(codec.groups_per_second * codec.layout.group_tokens) == 82
    assert len(rebuilt) == len(sound)
    assert log_mel_error(sound, rebuilt, 24_000) < 0.6 * log_mel_error(sound, melody(2.01, seed=5), 24_000)


def test_the_repeat_bias_makes_codes_repeat(codec, melody):
    def repeats(bias):
        settings = replace(SMALL, repeat_bias=bias)
        biased = MelCodec(settings, replace(codec.quantizer, levels=settings.levels), codec.smoother)
        return (np.diff(biased.encode(melody(3))[:, 1:3].ravel()) == 0).mean()

    assert repeats(0.2) > repeats(0) + 0.1


def test_silence_stays_silent(codec):
    assert np.abs(codec.decode(codec.encode(np.zeros(9000, np.float32)))).max() < 1e-3


def test_encoding_in_pieces_is_as_near_as_whole(codec, melody):
    sound, pieces = melody(12), copy.copy(codec)
    pieces.piece_groups = 2 * codec.context_groups
    same = pieces.encode(np.array_split(sound, 9)) == codec.encode(sound)
    assert same[:, 0].all()
    assert same.mean() > 0.95


def test_a_held_note_has_no_click_or_gap_between_pieces(codec, melody):
    held = np.tile(codec.encode(melody(2, seed=1))[2], (48, 1))
    pieces = copy.copy(codec)
    pieces.piece_groups, pieces.context_groups = 8, 4
    sound = pieces.decode(held)[8192:-8192]
    loudness = sound.reshape(-1, 512).std(1)
    assert loudness.min() > 0.7 * np.median(loudness)
    bends = np.abs(np.diff(sound, 2, prepend=sound[0], append=sound[-1]))[4096:-4096].reshape(-1, 4096)
    assert bends.max() < 2 * np.median(bends.max(1))


@pytest.mark.parametrize("groups", [1, 5])
def test_any_codes_decode_the_same_for_a_seed(codec, groups):
    codes = np.random.default_rng(0).integers(64, size=(groups, 7))
    sound = codec.decode(codes, seed=1)
    assert sound.shape == (groups * 2048,)
    assert np.isfinite(sound).all()
    entry, files = pack_tokenizer(codec)
    for again in (unpack_tokenizer(entry, files.__getitem__), pickle.loads(pickle.dumps(codec))):
        np.testing.assert_array_equal(again.decode(codes, seed=1), sound)
    assert not np.array_equal(codec.decode(codes, seed=2), sound)


def test_fitting_is_deterministic_even_on_very_little(melody):
    prints = [MelCodec.fit([melody(0.1)], replace(SMALL, bands=32), seed).fingerprint() for seed in (0, 0, 1)]
    assert prints[0] == prints[1] != prints[2]


@pytest.mark.slow
def test_coarse_and_fine_are_frames_by_codebooks(melody):
    sound, errors = melody(1), []
    for settings, shape in [(MelSettings.coarse(2, 16), (25, 2)), (MelSettings.fine(5, 32), (100, 5))]:
        codec = MelCodec.fit([melody(2)], settings)
        codes = codec.encode(sound)
        assert codes.shape == shape
        errors.append(log_mel_error(sound, codec.decode(codes), 24_000))
    assert errors[1] < errors[0]


def test_mistakes_are_explained():
    with pytest.raises(UserError, match="no readable audio"):
        MelCodec.fit([np.zeros(10, np.float32)])
    with pytest.raises(UserError, match="divisor"):
        MelSettings(strides=(4, 3, 1))
    with pytest.raises(UserError, match="at least 1 codebook"):
        MelSettings.fine(0)
