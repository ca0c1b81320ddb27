import shutil
import sys
import textwrap
import wave

import numpy as np
import pytest

from raytrainer import UserError, main, prepare
from raytrainer.audio.io import read_audio
from raytrainer.audio.prepare import AudioPreparation
from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare.text import TextPreparation
from raytrainer.data.sources import plan_preparation
from raytrainer.storage import Folder
from tests.music import melody, prepared_songs, songs, write_song

OUTSIDE_CODEC = """
    import numpy as np

    from raytrainer.tokenizers.audio.codec import Codec
    from raytrainer.tokenizers.audio.layout import Layout


    class Loudness(Codec):
        kind = "loudness"
        sample_rate, group_samples, layout = 8000, 800, Layout((1,), 256)
        heard = []

        @classmethod
        def for_recordings(cls, clips):
            cls.heard = list(clips(cls.sample_rate))
            return cls()

        def encode_piece(self, sound):
            return (np.abs(sound).reshape(-1, 800).max(1, keepdims=True).clip(0, 1) * 255).round().astype(int)

        def decode_piece(self, codes, seed, lead):
            return np.repeat(codes[:, 0] / 255, 800) * np.sin(np.arange(800 * len(codes)))

        def files(self):
            return {}

        @classmethod
        def from_files(cls, files):
            return cls()
"""


@pytest.fixture
def loudness(tmp_path, monkeypatch):
    """A codec that another package declares. Its codes tell how loud a track is."""
    package = tmp_path / "site" / "loudness-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: loudness\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[raytrainer.tokenizers]\nloudness = loudness:Loudness\n")
    (package.parent / "loudness.py").write_text(textwrap.dedent(OUTSIDE_CODEC))
    monkeypatch.syspath_prepend(package.parent)
    yield "loudness"
    sys.modules.pop("loudness", None)


def write_wav(path, channels, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, axis=1) * 32767).astype("<i2").tobytes())


def tracks_of(corpus, split):
    stream, layout = corpus.stream(split), corpus.tokenizer().layout
    tokens = stream.read(np.array([0]), len(stream))[0]
    return [layout.unflatten(track) for track in np.split(tokens, stream.document_starts()[1:])]


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.slow
def test_a_messy_library_is_prepared_and_described(tmp_path, loudness, capsys):
    music = tmp_path / "music"
    for seed, suffix in enumerate([".WAV", ".flac", ".mp3", ".ogg", ".opus", ".m4a"]):
        write_song(music / f"album {seed % 2}" / f"song{suffix}", 2.5, (44_100, 22_050)[seed % 2], seed)
    write_wav(music / "stereo.wav", [melody(3, 8000), melody(3, 8000, seed=9)])
    shutil.copy(music / "stereo.wav", music / "twin.wav")
    write_song(music / "blip.wav", 0.5)
    cut_short(write_song(music / "cut.flac", 6, seed=7))
    (music / "noise.mp3").write_bytes(b"not a song" * 100)
    (music / "cover.jpg").write_bytes(b"\xff\xd8\0" * 500_000)
    (music / "list.m3u").write_text("stereo.wav\n")

    words = ["prepare", str(music), "--out", str(tmp_path / "data"), "--tokenizer", loudness]
    assert main([*words, "--run.workers", "0"]) == 0
    out, progress = capsys.readouterr()
    told = dict(line.split(": ", 1) for line in out.splitlines() if ": " in line)
    assert told["tracks"].startswith("7 ")
    assert told["mixed to mono"] == "1 of the tracks"
    assert set(told["skipped as damaged"].split(", ")) == {"noise.mp3", "cut.flac"}
    assert told["skipped as too short (under 2 s)"] == "blip.wav"
    assert told["skipped as a copy of another file"] == "twin.wav"
    assert told["skipped as not audio"] == "cover.jpg, list.m3u"
    assert "raytrainer train music-tiny --data.path" in out
    assert "tracks encoded" in progress


def test_tracks_stay_whole_and_the_codec_hears_only_training(tmp_path, loudness):
    for level in range(1, 9):
        write_wav(tmp_path / "music" / f"{level}.wav", [np.full(24_000, level * 20 / 255)])
    corpus = prepare(tmp_path / "music", tmp_path / "data", tokenizer=loudness, val_fraction=0.25, workers=0)
    train, val = ([track.ravel().tolist() for track in tracks_of(corpus, side)] for side in ("train", "val"))
    assert len(val) == 2
    assert sorted(train + val) == [[level * 20] * 30 for level in range(1, 9)]
    assert {round(clip.max() * 255) for clip in corpus.tokenizer().heard} == {track[0] for track in train}


def test_a_lone_recording_gives_its_end_to_validation(tmp_path, loudness):
    write_wav(tmp_path / "set.wav", [np.repeat([100 / 255, 200 / 255], [72_000, 8000])])
    corpus = prepare(tmp_path / "set.wav", tmp_path / "data", tokenizer=loudness, workers=0)
    assert tracks_of(corpus, "train")[0].ravel().tolist() == [100] * 90
    assert tracks_of(corpus, "val")[0].ravel().tolist() == [200] * 10
    assert {round(clip.max() * 255) for clip in corpus.tokenizer().heard} == {100}
    assert "held out: the end of set.wav" in corpus.describe()


def test_late_damage_never_empties_a_split(tmp_path, loudness):
    for seed in range(8):
        song = write_song(tmp_path / "music" / f"{seed}.flac", 5, 8000, seed)
        if seed > 1:
            cut_short(song)
    corpus = prepare(tmp_path / "music", tmp_path / "data", tokenizer=loudness, workers=0)
    assert [len(tracks_of(corpus, split)) for split in ("train", "val")] == [1, 1]


def test_the_built_in_codec_is_the_default_and_is_stored():
    corpus = prepared_songs()
    codec = corpus.tokenizer()
    expected = [codec.encode(read_audio(song, codec.sample_rate)).tolist() for song in songs().iterdir()]
    stored = [track.tolist() for split in ("train", "val") for track in tracks_of(corpus, split)]
    assert codec.kind == "mel"
    assert sorted(stored) == sorted(expected)
    assert plan_preparation([songs()], DataConfig()).existing(corpus.folder) == corpus
    with pytest.raises(UserError, match="prepared with a mel tokenizer"):
        open_data(DataConfig(path=str(corpus.folder), tokenizer="snac_24khz"))


def test_ray_writes_the_same_tokens(tmp_path, ray_cluster):
    from raytrainer.cluster.data import map_on_cluster

    local = prepared_songs()
    plan = plan_preparation([songs()], DataConfig(), local.tokenizer())
    remote = plan.build(Folder.at(tmp_path), map_on_cluster)
    for split in ("train", "val"):
        np.testing.assert_equal(tracks_of(remote, split), tracks_of(local, split))


def test_what_a_folder_mostly_holds_decides(tmp_path):
    write_song(tmp_path / "jingle.mp3")
    (tmp_path / "notes.txt").write_text("word " * 10)
    assert isinstance(plan_preparation([tmp_path], DataConfig()), AudioPreparation)
    assert isinstance(plan_preparation([tmp_path], DataConfig(tokenizer="byte")), TextPreparation)
    (tmp_path / "book.txt").write_text("word " * 100_000)
    assert isinstance(plan_preparation([tmp_path], DataConfig()), TextPreparation)
    assert isinstance(plan_preparation([tmp_path], DataConfig(tokenizer="mel")), AudioPreparation)


def test_mistakes_are_refused_before_any_work(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    (tmp_path / "bad.wav").write_bytes(b"RIFF\0")
    with pytest.raises(UserError, match=r"no usable audio; skipped as damaged: bad\.wav"):
        plan_preparation([tmp_path], DataConfig())
    with pytest.raises(UserError, match="did you mean snac_44khz"):
        plan_preparation([songs()], DataConfig(tokenizer="snac44"))
    with pytest.raises(UserError, match="the built-in codec, mel"):
        plan_preparation([songs()], DataConfig(tokenizer="snac_44khz"))
