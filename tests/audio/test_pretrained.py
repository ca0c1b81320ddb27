import pickle
import sys

import numpy as np
import pytest
import torch

from raytrainer.audio.codecs.named import choose_codec
from raytrainer.audio.fidelity import fidelity
from raytrainer.errors import UserError
from raytrainer.tokenizers.registry import pack_tokenizer, unpack_tokenizer
from tests.convert.support import cached_model
from tests.neural_codecs import CONFIGS, random_codec

pytestmark = pytest.mark.slow


def whole(model, sound):
    """The codes and the sound that transformers makes of a recording in one call."""
    options = (
        {"bandwidth": model.config.target_bandwidths[-1]} if model.config.model_type == "encodec" else {}
    )
    output = model(torch.tensor(sound)[None, None], **options)
    return output.audio_codes.squeeze().T.numpy(), output.audio_values.flatten().numpy()


@pytest.mark.parametrize("name", CONFIGS)
def test_pieces_join_as_if_encoded_and_decoded_whole(melody, name):
    folder, model = random_codec(name)
    codec = choose_codec(f"{folder}:4")
    codec.piece_groups = 7
    sound = melody(4)[: 45 * codec.group_samples]
    codes, rebuilt = whole(model, sound)
    assert len(np.unique(codes, axis=0)) > 10
    np.testing.assert_array_equal(codec.encode(np.array_split(sound, 11)), codes)
    decoded = codec.decode(codes)
    assert len(decoded) == len(sound)
    np.testing.assert_allclose(decoded[: len(rebuilt)], rebuilt, atol=1e-4 * np.abs(rebuilt).max())
    np.testing.assert_array_equal(codec.first_levels(2).encode(sound), codes[:, :2])
    assert [len(codec.encode(sound[:size])) for size in (0, 1, codec.group_samples + 1)] == [0, 1, 2]


def test_the_published_mimi_joins_its_pieces_and_keeps_the_melody(melody):
    codec, sound = choose_codec(f"{cached_model('kyutai/mimi')}:8"), melody(1.6)
    codec.piece_groups = 7
    codes = codec.encode(sound)
    assert (codes == whole(codec.model, sound)[0][:, :8]).mean() > 0.98  # rounding may tip a near tie
    kept = fidelity(sound, codec.decode(codes), codec.sample_rate)
    assert kept.si_sdr > 5 and kept.pitch_class_kept > 0.9


def test_a_stored_codec_is_the_same_and_is_loaded_once(melody):
    codec = choose_codec(f"{random_codec('mimi')[0]}:3")
    entry, files = pack_tokenizer(codec)
    for copy in (unpack_tokenizer(entry, files.__getitem__), pickle.loads(pickle.dumps(codec))):
        assert (copy.fingerprint(), copy.alias) == (codec.fingerprint(), "mimi:3")
        assert copy.model is codec.model
    assert codec.first_levels(2).fingerprint() != codec.fingerprint()
    codes = codec.encode(melody(1))
    latents = codec.model.quantizer.decode(torch.tensor(codes.T[None], dtype=torch.long))[0].T
    np.testing.assert_allclose(codec.code_vectors()[range(3), codes].sum(1), latents, atol=1e-5)


def test_mistakes_are_named(tmp_path, monkeypatch):
    folder, _ = random_codec("mimi")
    with pytest.raises(UserError, match="has 4 codebooks, so ask for 1 to 4, not 5"):
        choose_codec(f"{folder}:5")
    with pytest.raises(UserError, match="mel cannot be cut to 2 codebooks"):
        choose_codec("mel:2")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises(UserError, match=r"cannot read .*model.safetensors"):
        choose_codec(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="is damaged"):
        choose_codec(str(tmp_path)).encode(np.zeros(9))

    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(UserError, match=r"kyutai/mimi.*the built-in codec, mel"):
        choose_codec("mimi:4")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"raytrainer\[codecs\]"):
        choose_codec(str(folder))
