import io
import wave

import av
import numpy as np
import pytest

from raytrainer.audio.io import FORMATS, Upload, audio_bytes, probe, read_audio, stream_audio, write_audio
from raytrainer.audio.sound import spectrogram_png
from raytrainer.audio.tracks import excerpts
from raytrainer.errors import UserError


def sine(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def wav(channels, rate, width=2):
    whole = (np.stack(channels, axis=1).astype(float) * 2**31).astype("<i4")
    top_bytes = whole.reshape(-1, 1).view(np.uint8)[:, 4 - width :]
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(channels), width, rate, 0, "NONE", ""))
        file.writeframes((top_bytes ^ 128 if width == 1 else top_bytes).tobytes())
    return Upload(content.getvalue())


@pytest.mark.parametrize("rate", [24_000, 44_100])
@pytest.mark.parametrize("suffix", FORMATS)
def test_each_format_is_written_as_named_and_reads_back(tmp_path, suffix, rate):
    path, sound = tmp_path / "new" / f"a{suffix.upper()}", sine(0.5, rate)
    write_audio(path, sound, rate)
    with av.open(str(path)) as container:
        assert {".opus": "ogg"}.get(suffix, suffix[1:]) in container.format.name
    back = read_audio(path, rate)
    assert back.dtype == np.float32
    assert 0 <= len(back) - len(sound) <= (1024 if suffix == ".m4a" else 1)
    assert np.abs(back[: len(sound)] - sound).mean() < 0.03
    assert audio_bytes(sound, rate, path) == path.read_bytes()


@pytest.mark.parametrize(
    ("rate", "width", "count"), [(8000, 1, 1), (44_100, 2, 2), (96_000, 3, 6), (22_050, 4, 11)]
)
def test_any_rate_depth_and_channels_give_the_mean(rate, width, count):
    upload = wav([*[np.zeros(rate)] * (count - 1), sine(1, rate)], rate, width)
    assert (probe(upload).sample_rate, probe(upload).channels) == (rate, count)
    np.testing.assert_allclose(read_audio(upload, 24_000)[50:-50], sine(1, 24_000)[50:-50] / count, atol=0.01)


def test_a_long_recording_comes_in_pieces():
    lengths = [len(piece) for piece in stream_audio(wav([sine(30, 8000)], 8000), 24_000)]
    assert sum(lengths) == 30 * 24_000
    assert max(lengths) < 3 * 24_000


def test_cover_art_is_ignored():
    content = io.BytesIO()
    with av.open(content, "w", "mp3") as container:
        audio = container.add_stream("libmp3lame", 24_000, layout="mono")
        art = container.add_stream("png", width=8, height=8, pix_fmt="rgb24")
        container.mux([*art.encode(av.VideoFrame(8, 8, "rgb24")), *art.encode(None)])
        frame = av.AudioFrame.from_ndarray(sine(1, 24_000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 24_000, 0
        container.mux([*audio.encode(frame), *audio.encode(None)])
    assert b"APIC" in content.getvalue()
    assert len(read_audio(Upload(content.getvalue()), 24_000)) == 24_000


def test_joined_mp3s_may_change_rate():
    joined = b"".join(audio_bytes(sine(1, rate), rate, "a.mp3") for rate in (44_100, 32_000))
    assert len(read_audio(Upload(joined), 8000)) / 8000 == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "content", [b"", b"liner notes\n" * 99, np.random.default_rng(0).bytes(9999)], ids=len
)
def test_a_file_that_is_not_audio_is_named(tmp_path, suffix, content):
    (path := tmp_path / f"broken{suffix}").write_bytes(content)
    with pytest.raises(UserError, match=path.name):
        read_audio(path, 24_000)


def test_damage_in_the_middle_a_missing_file_and_an_empty_one_are_named(tmp_path, melody):
    content = bytearray(audio_bytes(melody(2), 24_000, "a.flac"))
    content[20_000:30_000] = bytes(10_000)
    with pytest.raises(UserError, match=r"a\.flac is damaged"):
        read_audio(Upload(bytes(content), "a.flac"), 24_000)
    with pytest.raises(UserError, match=r"cannot read .*gone\.wav"):
        read_audio(tmp_path / "gone.wav", 24_000)
    with pytest.raises(UserError, match="the upload"):
        read_audio(wav([np.zeros(0)], 8000), 24_000)


def test_the_cap_on_seconds():
    upload = wav([sine(2, 8000)], 8000)
    assert len(read_audio(upload, 8000, max_seconds=2)) == 16_000
    with pytest.raises(UserError, match=r"longer than 1\.9 seconds"):
        read_audio(upload, 8000, max_seconds=1.9)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.wav", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n"),
        ("concat:other.mp3|other.mp3", "not audio"),
    ],
)
def test_a_file_cannot_make_another_be_opened(tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "other.mp3", sine(1, 24_000), 24_000)
    (tmp_path / name).write_text(text)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    for source in ((tmp_path / name).relative_to(tmp_path), Upload(text.encode(), name)):
        with pytest.raises(UserError, match="is damaged, or is not"):
            read_audio(source, 24_000)


@pytest.mark.parametrize(("gain", "peak"), [(0, 0), (0.01, 0.005), (8, 1)])
def test_wav_is_16_bit_and_is_only_ever_turned_down(gain, peak):
    with wave.open(io.BytesIO(audio_bytes(gain * sine(1, 44_100), 44_100))) as file:
        assert file.getparams()[:4] == (1, 2, 44_100, 44_100)
        samples = np.frombuffer(file.readframes(44_100), "<i2") / 32768
    np.testing.assert_allclose(samples, 2 * peak * sine(1, 44_100), atol=1e-4)


def test_a_name_without_a_format_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"end it with \.wav"):
        write_audio(tmp_path / "song.txt", sine(1, 8000), 8000)
    assert not list(tmp_path.iterdir())


def test_excerpts_are_bounded_spread_and_pass_over_damage():
    ramp = wav([np.linspace(0, 0.9, 90 * 8000) + 0.1 * sine(90, 8000)], 8000)
    found = list(excerpts([Upload(b"damaged"), ramp], 8000, seconds=36))
    assert [len(clip) for clip in found] == [6 * 8000] * 3
    assert [clip.mean() for clip in found] == pytest.approx([0.15, 0.45, 0.75], abs=0.02)
    assert len(list(excerpts([ramp] * 500, 8000, seconds=12))) == 2
    assert not list(excerpts([], 8000))


def test_a_spectrogram_shows_a_higher_tone_higher_up():
    png = spectrogram_png(np.concatenate([sine(9, 8000, 200), sine(9, 8000, 2000)]), 8000, max_width=100)
    with av.open(io.BytesIO(png)) as image:
        brightness = next(image.decode(video=0)).to_ndarray(format="rgb24").sum(-1)
    assert brightness.shape == (256, 100)
    assert brightness[:, 75].argmax() < 128 < brightness[:, 25].argmax()
