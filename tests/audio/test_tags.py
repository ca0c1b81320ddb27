import shutil
from pathlib import Path

import pytest

from raytrainer import UserError, load, train
from raytrainer.audio.dataset import EncodedTracks
from raytrainer.audio.tags import read_tags
from raytrainer.config.data import DataConfig
from raytrainer.data.sources import plan_preparation
from tests.music import melody, prepared_songs, songs, tiny_delayed, write_media

NAMES = ["Jazz/Earth, Wind/01.mp3", "Jazz/Café/01.mp3", "Rock/Live at 5.0.flac", "loose.wav"]
FILES = {Path(name): f"/home/me/Music/{name}" for name in NAMES}


def from_table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "tags.csv").write_text(text, encoding)
    return list(read_tags(str(tmp_path / "tags.csv"), FILES, None).values())


def test_folders_below_the_common_one_are_tags():
    assert list(read_tags("folders", FILES, None).values()) == [
        ["earth wind", "jazz"],
        ["café", "jazz"],
        ["rock"],
        [],
    ]
    with pytest.raises(UserError, match="gives no track a tag"):
        read_tags("folders", {Path("a"): "/music/a.wav", Path("b"): "/music/b.wav"}, None)


@pytest.mark.parametrize(
    ("suffix", "encoder"), [("mp3", "libmp3lame"), ("flac", "flac"), ("ogg", "libopus"), ("m4a", "aac")]
)
def test_genres_artists_and_albums_in_metadata_are_tags(tmp_path, suffix, encoder):
    fields = {"genre": "Jazz; Funk", "artist": "Earth, Wind", "album": "Été", "title": "One"}
    file = write_media(tmp_path / f"song.{suffix}", melody(0.2), encoder, **fields)
    assert read_tags("metadata", {file: str(file)}, None) == {file: ["earth wind", "funk", "jazz", "été"]}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('file,tags\nJazz/Café/01.mp3,"Slow, sad"\nLive at 5.0.flac,loud\n', "utf-8"),
        (
            "My songs\r\n\r\nFile Name;Mood;Genre\r\nCafe\u0301\\01.MP3;slow;SAD\r\nlive at 5.0;;loud\r\n",
            "utf-16",
        ),
        ("path,tag\nCafé/01,slow\nCafé/01,sad\n/home/me/Music/Rock/Live at 5.0.flac,['loud']\n", "utf-8-sig"),
    ],
)
def test_a_table_names_files_by_the_end_of_their_path(tmp_path, text, encoding):
    assert from_table(tmp_path, text, encoding) == [[], ["sad", "slow"], ["loud"], []]


def test_what_a_table_leaves_unclear_is_named(tmp_path, caplog):
    from_table(tmp_path, "file,tags,year\nloose.wav,a,1999\nlost.wav,b,2000\n")
    assert "line 3: 'lost.wav'" in caplog.text
    assert "['year'] give no tags" in caplog.text
    for text, message in {
        "file,tags\n01.mp3,a\n": "line 2: 2 files are called '01.mp3'",
        "file,tags\nloose.wav,a,b\n": "line 2: the row has 3 cells",
        "song,notes\nloose.wav,a\n": "name one of them file and another tags",
    }.items():
        with pytest.raises(UserError, match=message):
            from_table(tmp_path, text)
    with pytest.raises(UserError, match="folder, which is no file"):
        read_tags("folder", FILES, None)


@pytest.mark.slow
def test_a_model_learns_the_tags_of_its_folders(tmp_path, text_file):
    for number, song in enumerate(sorted(songs().iterdir())):
        (tmp_path / "music" / f"Album {number}").mkdir(parents=True)
        shutil.copy(song, tmp_path / "music" / f"Album {number}")
    codec = prepared_songs().tokenizer()
    plain, plan = (
        plan_preparation([tmp_path / "music"], DataConfig(tags=tags), codec) for tags in (None, "folders")
    )
    assert plain.fingerprint != plan.fingerprint
    corpus = plan.build(plan.cache)
    tracks = EncodedTracks.of(corpus, "train", codec.layout, corpus.tags())
    # Each song is longer than the one before, so the order of their lengths is that of their albums.
    assert tracks.tag_rows(tracks.groups.argsort())["tags"].tolist() == [[True, False], [False, True]]
    assert "unused tags of held-out tracks: album" in corpus.describe()

    keys = {"data.path": str(corpus.folder), "data.tags": "folders", "schedule.kind": "constant"}
    for steps in (2, 3):
        run = train(tiny_delayed(tmp_path / "run", keys | {"train.steps": steps})).dir
    assert load(run).tags == plan.tags() == corpus.tags()
    assert load(run).transformer.tags["out"].weight.any(0).all()
    with pytest.raises(UserError, match="its tags are settled"):
        train(tiny_delayed(tmp_path / "other", keys | {"data.tags": "metadata"}))
    with pytest.raises(UserError, match=r"data\.tags is for music"):
        plan_preparation([text_file], DataConfig(tags="folders"))
