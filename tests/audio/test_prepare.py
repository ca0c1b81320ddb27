import shutil
import sys
import textwrap
import wave

import numpy as np
import pytest
import soundfile

from raytrainer import UserError, main, prepare
from raytrainer.audio.prepare import AudioPreparation
from raytrainer.audio.recording import encode_file
from raytrainer.config import Config
from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare.text import TextPreparation
from raytrainer.data.sources import plan_preparation
from raytrainer.storage import Folder
from tests.music import melody, prepared_songs, songs, write_media, write_song

AS_IT_IS = {"normalize_loudness": False, "workers": 0}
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


def buzz(levels):
    """A tone whose samples have these magnitudes, at 8000 Hz."""
    return levels * np.resize([1, 1, -1, -1], len(levels))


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

    write_media(music / "video.mkv", melody(3, seed=10), "flac", title="one")
    write_media(music / "video again.mka", melody(3, seed=10), "flac", title="another")
    write_wav(music / "hush.wav", [np.zeros(24_000)])
    write_wav(music / "hollow.wav", [melody(3, 8000, seed=11), -melody(3, 8000, seed=11)])
    soundfile.write(music / "spike.wav", np.append(melody(3, seed=12), 1e30), 24_000, "FLOAT")
    soundfile.write(music / "wild.wav", 1e9 * melody(3), 24_000, "FLOAT")
    for number in range(7):
        (music / f"scan\n{number}.png").write_bytes(b"\0")

    words = ["prepare", str(music), "--out", str(tmp_path / "data"), "--tokenizer", loudness]
    assert main([*words, "--run.workers", "0"]) == 0
    out, progress = capsys.readouterr()
    told = dict(line.split(": ", 1) for line in out.splitlines() if ": " in line)
    assert told["tracks"].startswith("10 ")
    assert told["mixed to mono"] == "2 of the tracks"
    assert set(told["skipped as damaged"].split(", ")) == {"noise.mp3", "cut.flac"}
    assert told["skipped as too short (under 2 s)"] == "blip.wav"
    assert told["skipped as a copy of another file"] == "twin.wav, video.mkv"
    assert told["skipped as not audio"].endswith("and 4 more")
    assert (told["skipped as silent (under -60 LUFS)"], told["skipped as out of range"]) == (
        "hush.wav",
        "wild.wav",
    )
    assert set(told["mended"].split(", ")) == {"hollow.wav", "spike.wav"}
    notes = dict(line.split(": ", 1) for line in (tmp_path / "data/skipped.txt").read_text().splitlines())
    assert len(notes) == 18
    assert notes[f"{music}/twin.wav"] == f"skipped as a copy of another file: {music}/stereo.wav"
    assert notes[f"{music}/cut.flac"].startswith("skipped as damaged: ")
    assert notes[f"{music}/spike.wav"] == "mended: samples out of range were set to 0 (1)"
    assert "raytrainer train music-tiny --data.path" in out
    assert "tracks encoded" in progress


def test_tracks_stay_whole_and_the_codec_hears_only_training(tmp_path, loudness):
    for level in range(1, 9):
        write_wav(tmp_path / "music" / f"{level}.wav", [buzz(np.full(24_000, level * 20 / 255))])
    corpus = prepare(tmp_path / "music", tmp_path / "data", tokenizer=loudness, val_fraction=0.25, **AS_IT_IS)
    train, val = ([track.ravel().tolist() for track in tracks_of(corpus, side)] for side in ("train", "val"))
    assert len(val) == 2
    assert sorted(train + val) == [[level * 20] * 30 for level in range(1, 9)]
    assert {round(clip.max() * 255) for clip in corpus.tokenizer().heard} == {track[0] for track in train}


def test_tracks_get_one_loudness_unless_told(tmp_path, loudness):
    for level in range(1, 5):
        write_wav(tmp_path / "music" / f"{level}.wav", [buzz(np.full(24_000, 0.5**level))])
    corpus = prepare(tmp_path / "music", tmp_path / "data", tokenizer=loudness, workers=0)
    (code,) = np.unique([track for side in ("train", "val") for track in tracks_of(corpus, side)])
    assert {round(clip.max() * 255) for clip in corpus.tokenizer().heard} == {code}
    assert corpus.tokenizer().target_lufs == -20
    keys = {
        "data.path": str(tmp_path / "music"),
        "data.tokenizer": loudness,
        "data.normalize_loudness": False,
    }
    corpus = open_data(Config().with_values(keys).data).build(Folder.at(tmp_path / "as it is"))
    assert len(np.unique([track for side in ("train", "val") for track in tracks_of(corpus, side)])) == 4


def test_the_first_reader_keeps_its_files_and_their_levels(tmp_path, loudness):
    for level in (1, 2):
        write_wav(tmp_path / "music" / f"{level}.wav", [np.full(24_000, level * 20 / 255)])
    config = DataConfig(tokenizer=loudness, reader_version=1)
    before = plan_preparation([tmp_path / "music"], config).fingerprint
    write_media(tmp_path / "music" / "new.aiff", melody(3), "pcm_s16be")
    shutil.copy(tmp_path / "music" / "new.aiff", tmp_path / "music" / "misnamed.wav")
    corpus = plan_preparation([tmp_path / "music"], config).build(Folder.at(tmp_path / "data"))
    assert corpus.fingerprint == before
    assert sorted(tracks_of(corpus, side)[0].max() for side in ("train", "val")) == [20, 40]


def test_a_fitted_codec_is_reused(tmp_path):
    write_song(tmp_path / "more" / "new.flac", seed=9)
    first = prepared_songs()
    again = prepare(tmp_path / "more", tmp_path / "data", tokenizer=str(first.folder), **AS_IT_IS)
    assert again.manifest["tokenizer"] == first.manifest["tokenizer"]
    assert open_data(DataConfig(path=str(again.folder), tokenizer=str(first.folder))) == again


def test_a_lone_recording_gives_its_end_to_validation(tmp_path, loudness):
    write_wav(tmp_path / "set.wav", [buzz(np.repeat([100 / 255, 200 / 255], [72_000, 8000]))])
    corpus = prepare(tmp_path / "set.wav", tmp_path / "data", tokenizer=loudness, **AS_IT_IS)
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
    expected = [encode_file(codec, song).codes.tolist() for song in songs().iterdir()]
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


def test_a_video_among_notes_does_not_make_them_music(tmp_path):
    write_media(tmp_path / "demo.mp4", melody(3), "aac")
    (tmp_path / "notes.txt").write_text("word " * 100)
    assert isinstance(plan_preparation([tmp_path], DataConfig()), TextPreparation)
    assert isinstance(plan_preparation([tmp_path], DataConfig(tokenizer="mel")), AudioPreparation)
    write_media(tmp_path / "live.mp4", melody(3, seed=1), "aac")
    assert isinstance(plan_preparation([tmp_path], DataConfig()), AudioPreparation)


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
