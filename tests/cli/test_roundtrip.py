import pytest

from raytrainer import main, prepare, round_trip
from raytrainer.audio.io import read_audio
from tests.audio.test_snac import saved
from tests.generation.models import write_tiny
from tests.music import music_run, prepared_songs, songs, write_song


def test_a_stored_codec_keeps_the_length_and_the_sound(tmp_path, capsys):
    song, out = write_song(tmp_path / "song.wav", 1.2345, seed=9), tmp_path / "back.flac"
    assert main(["roundtrip", str(song), "--out", str(out), "--codec", str(prepared_songs().folder)]) == 0
    assert len(read_audio(out, 24_000)) == len(read_audio(song, 24_000))
    trip = round_trip(song, music_run())
    assert f"mean log-mel error: {trip.error_db:.2f} dB" in capsys.readouterr().out
    assert trip.error_db < 4
    assert not trip.fitted_here


@pytest.mark.slow
def test_with_no_data_the_codec_is_fitted_on_the_file_and_says_so(tmp_path, capsys):
    assert (
        main(["roundtrip", str(write_song(tmp_path / "a.wav", 0.5)), "--out", str(tmp_path / "b.mp3")]) == 0
    )
    assert "fitted on: this file alone" in capsys.readouterr().out


@pytest.mark.slow
def test_snac_from_the_hub_is_stored_whole_with_the_data(tmp_path, monkeypatch):
    folder = saved(tmp_path, "24khz")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: folder)
    corpus = prepare(songs(), tmp_path / "data", tokenizer="snac_24khz", workers=0)
    song = write_song(tmp_path / "song.wav", 0.3)
    by_name = round_trip(song, "hubertsiuzdak/snac_24khz").sound.samples
    monkeypatch.delattr("huggingface_hub.snapshot_download")
    (tmp_path / "pytorch_model.bin").unlink()
    assert round_trip(song, corpus.folder.path).sound.samples.tolist() == by_name.tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["song.wav", "--out", "song.wav"], "would overwrite the input"),
        (["gone.wav", "--out", "back.wav"], "cannot read gone.wav"),
        (["song.wav", "--out", "back.wav", "--codec", "text"], "name an audio codec"),
    ],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write_song(tmp_path / "song.wav", 0.1)
    write_tiny(tmp_path / "text")
    assert main(["roundtrip", *words]) == 2
    assert message in capsys.readouterr().err
