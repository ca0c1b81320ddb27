import json
import pickle

import numpy as np
import pytest
import torch
from snac import SNAC

from raytrainer.audio.codecs.named import PUBLISHED
from raytrainer.audio.codecs.snac import SnacCodec
from raytrainer.errors import UserError
from raytrainer.tokenizers.registry import pack_tokenizer, unpack_tokenizer

# The published rates, strides and attention, in narrower layers.
NARROW = {"encoder_dim": 4, "decoder_dim": 64, "codebook_size": 4096, "codebook_dim": 8}
PLAIN = {"encoder_rates": [2, 4, 8, 8], "decoder_rates": [8, 8, 4, 2], "vq_strides": [4, 2, 1]}
ATTENDING = {"encoder_rates": [2, 3, 8, 8], "decoder_rates": [8, 8, 3, 2], "vq_strides": [8, 4, 2, 1]}
CONFIGS = {
    "24khz": {**NARROW, **PLAIN, "sampling_rate": 24_000, "attn_window_size": None},
    "32khz": {**NARROW, **ATTENDING, "sampling_rate": 32_000, "attn_window_size": 32},
    "44khz": {**NARROW, **ATTENDING, "sampling_rate": 44_100, "attn_window_size": 32},
}


def saved(folder, name, **changes):
    config = CONFIGS[name] | changes
    torch.manual_seed(0)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(SNAC(**config).state_dict(), folder / "pytorch_model.bin")
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "group", "per_s"), [("24khz", 2048, 82), ("32khz", 3072, 156), ("44khz", 3072, 215)]
)
def test_rates_layout_and_length(tmp_path, melody, name, group, per_s):
    codec = SnacCodec.fetch(saved(tmp_path, name))
    assert (codec.sample_rate, codec.group_samples, codec.layout) == PUBLISHED[f"hubertsiuzdak/snac_{name}"]
    assert (codec.group_samples, round(codec.groups_per_second * codec.layout.group_tokens)) == (group, per_s)
    codes = codec.encode(melody(1)[: 2 * group + 1])
    assert len(codes) == 3
    assert len(codec.decode(codes, samples=2 * group + 1)) == 2 * group + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["24khz", "44khz"])
def test_pieces_match_the_package_on_the_whole(tmp_path, melody, name):
    folder = saved(tmp_path, name, noise=False)
    codec, model = SnacCodec.fetch(folder), SNAC.from_pretrained(folder)
    codec.piece_groups = 12
    sound = melody(4)[: 24 * codec.group_samples]
    with torch.no_grad():
        rebuilt, levels = model(torch.tensor(sound)[None, None])
    codes = codec.encode(sound)
    assert len(np.unique(codes)) > codec.layout.group_tokens
    for level, expected in enumerate(levels):
        assert codes[:, codec.layout.column_levels == level].ravel().tolist() == expected[0].tolist()
    np.testing.assert_allclose(codec.decode(codes), rebuilt.flatten(), atol=1e-5)


def test_decoding_is_seeded_and_survives_storage(tmp_path):
    codec = SnacCodec.fetch(saved(tmp_path, "24khz"))
    codes = np.random.default_rng(0).integers(4096, size=(2, 7))
    state = torch.get_rng_state()
    sound = codec.decode(codes, seed=1)
    assert not np.array_equal(sound, codec.decode(codes, seed=2))
    entry, files = pack_tokenizer(codec)
    for copy in (unpack_tokenizer(entry, files.__getitem__), pickle.loads(pickle.dumps(codec))):
        assert copy.fingerprint() == codec.fingerprint()
        np.testing.assert_array_equal(copy.decode(codes, seed=1), sound)
    assert torch.equal(torch.get_rng_state(), state)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "config.json").write_text("{}")
    torch.save(MakesAFile(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        SnacCodec.fetch(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_failed_download_names_the_built_in_codec(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(UserError, match="the built-in codec, mel"):
        SnacCodec.fetch("hubertsiuzdak/snac_24khz")
    with pytest.raises(UserError, match="is not a SNAC model"):
        SnacCodec.fetch(str(tmp_path))
