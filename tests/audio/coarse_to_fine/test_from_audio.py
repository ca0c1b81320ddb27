import json

import numpy as np
import pytest

import raytrainer
from raytrainer import UserError
from raytrainer.audio.coarse_to_fine.dataset import PairedDataset
from raytrainer.audio.io import read_audio
from raytrainer.audio.recording import encode_file
from raytrainer.tokenizers import registry
from raytrainer.tokenizers.codec import Codec, CodecLayout
from tests.music import songs, write_song
from tests.pairs import SHAPES, tiny_fine, write_folders
from tests.serving.servers import serving
from tests.support import json_lines


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    out = tmp_path_factory.mktemp("paired") / "data"
    return raytrainer.prepare(songs(), out, coarse="2x8", fine="3x10", workers=0)


@pytest.mark.slow
def test_audio_becomes_two_streams_of_the_same_instants(corpus):
    pair = corpus.tokenizer()
    assert (pair.coarse_rate, pair.fine.codec.groups_per_second, pair.ratio) == (25, 100, 4)
    assert (pair.coarse[:2], pair.fine[:2]) == ((2, 8), (3, 10))
    (held_out,) = (song for song in songs().iterdir() if song.name in corpus.manifest["summary"]["held out"])
    window = PairedDataset.of(corpus, "val", pair, frames=10, everywhere=False).read(np.array([3]))
    assert np.array_equal(window["coarse"][0], encode_file(pair.coarse.codec, held_out).codes[30:40])
    assert np.array_equal(window["fine"][0], encode_file(pair.fine.codec, held_out).codes[120:160])


@pytest.mark.slow
@pytest.mark.parametrize("coarse_as_fine", [False, True])
def test_a_run_turns_an_audio_file_into_sound_of_its_length(coarse_as_fine, corpus, tmp_path):
    values = {"train.steps": 2, "sample.count": 1, "fine.coarse_as_fine": coarse_as_fine}
    run = raytrainer.train(tiny_fine(str(corpus.folder), tmp_path / "run", values)).dir
    assert {path.suffix for path in (tmp_path / "run" / "samples").iterdir()} == {".wav", ".png"}
    assert {"fine/si_sdr", "fine_coarse/si_sdr"} <= json_lines(run)[-1].keys()
    song, out = write_song(tmp_path / "song.wav", seconds=0.51), tmp_path / "out.wav"
    assert raytrainer.main(["sample", run, "--prompt-audio", str(song), "--out", str(out)]) == 0
    assert len(read_audio(out, 24_000)) == len(read_audio(song, 24_000))


@pytest.mark.slow
def test_the_audio_route_refines_audio_and_codes_within_its_limits(corpus, tmp_path):
    run = raytrainer.train(tiny_fine(str(corpus.folder), tmp_path / "run", {"train.steps": 2})).dir
    short, long = write_song(tmp_path / "short.wav", 0.3), write_song(tmp_path / "long.wav", 0.6)
    np.save(codes := tmp_path / "coarse.npy", np.zeros((7, 2), int))
    with serving(run, max_seconds=0.5) as server:

        def post(path, **fields):
            upload = path and {"prompt_audio": path.read_bytes()}
            return server.http.post("/v1/audio/generations", data={"seed": 1, **fields}, files=upload)

        for path, kind in ((short, "wav"), (codes, "npy")):
            expected = raytrainer.load(run).generate_sound(path, seed=1).file(f"sound.{kind}")
            assert post(path, response_format=kind).content == expected
        assert post(long, seconds=0.25, response_format="json").json()["seconds"] == 0.25
        assert "longer than 0.5 seconds" in post(long).json()["error"]["message"]
        assert "needs prompt audio" in post(None).json()["error"]["message"]


def test_data_of_another_kind_is_refused_with_the_remedy(corpus, text_file, tmp_path):
    for data, values, said in (
        (None, {}, "give audio or .npy streams as --data.path"),
        (text_file, {}, "holds neither audio nor paired streams"),
        (str(corpus.folder), {"task.name": "text"}, "use a preset such as fine-tiny"),
    ):
        with pytest.raises(UserError, match=said):
            raytrainer.train(tiny_fine(data, tmp_path / "run", values))


class Steps(Codec):
    """A user's own codec, whose sound is its first code."""

    kind = "steps"
    sample_rate, group_samples, layout = 8000, 160, CodecLayout((1, 1, 1), 10)

    def encode_piece(self, sound):
        return np.repeat((sound[::160, None] * 10).round().clip(0, 9), 3, axis=1).astype(int)

    def decode_piece(self, codes, seed, lead):
        return np.repeat(codes[:, 0] / 10, 160)

    def files(self):
        return {"steps.json": json.dumps({}).encode()}

    @classmethod
    def from_files(cls, files):
        return cls()


def test_a_named_codec_turns_the_codes_of_own_arrays_into_sound(tmp_path, monkeypatch):
    monkeypatch.setitem(registry._BUILT_IN, "steps", f"{__name__}:Steps")
    data, values = write_folders(tmp_path / "codes"), {"data": SHAPES | {"fine": "steps"}, "train.steps": 1}
    run = raytrainer.train(tiny_fine(data, tmp_path / "run", values)).dir
    sound = raytrainer.load(run).generate_sound(data / "coarse" / "song-1.npy", seed=0)
    assert sound.codes.shape == (6, 3)
    assert sound.samples == pytest.approx(np.repeat(sound.codes[:, 0] / 10, 160))
