import av
import numpy as np
import pytest
import soundfile

from raytrainer.audio.fidelity import fidelity
from raytrainer.audio.io import Upload, audio_digest, limited, probe, read_audio
from raytrainer.audio.recording import Recording, encode_file
from raytrainer.errors import UserError
from tests.music import melody, prepared_songs, write_media

RATE = 24_000


def sine(seconds, hertz=997, peak=0.1):
    return (peak * np.sin(2 * np.pi * hertz * np.arange(int(seconds * RATE)) / RATE)).astype(np.float32)


def floats(path, sound, rate=RATE):
    soundfile.write(path, sound, rate, "FLOAT")
    return path


def ogg_page(body, number):
    """A page with another sequence number, from what follows its magic. Only page 0 begins the stream."""
    flags = bytes([body[1] & ~2 if number else body[1]])
    start, crc = b"OggS" + body[:1] + flags + body[2:14] + number.to_bytes(4, "little"), 0
    for byte in start + bytes(4) + body[22:]:
        crc ^= byte << 24
        for _ in range(8):
            crc = (crc << 1) ^ (0x104C11DB7 if crc >> 31 else 0)
    return start + crc.to_bytes(4, "little") + body[22:]


def whole(recording, target_lufs=None):
    return np.concatenate(list(recording.sound(RATE, target_lufs)))


@pytest.mark.parametrize(
    ("suffix", "encoder"),
    [
        *[
            (".aiff", "pcm_s16be"),
            (".wma", "wmav2"),
            (".caf", "alac"),
            (".wv", "wavpack"),
            (".au", "pcm_s16be"),
        ],
        *[(".mp4", "aac"), (".mkv", "flac"), (".webm", "libopus"), (".aac", "aac"), (".m4b", "aac")],
        *[(".mp3", "libmp3lame"), (".flac", "flac"), (".wav", "pcm_f32le"), (".ogg", "libopus")],
    ],
)
def test_each_format_is_read_and_tags_do_not_change_its_digest(tmp_path, suffix, encoder):
    plain, tagged, other = (
        write_media(tmp_path / f"{name}{suffix}", sine(1, hertz), encoder, title=name * 9)
        for name, hertz in (("a", 997), ("bb", 997), ("c", 500))
    )
    assert Recording.measure(plain).lufs == pytest.approx(-23, abs=0.7)  # the reference tone of BS.1770
    assert audio_digest(plain) == audio_digest(tagged) != audio_digest(other)


def test_an_ogg_with_its_headers_twice_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.ogg", np.stack([sine(1)] * 2, 1), RATE)
    pages = path.read_bytes().split(b"OggS")[1:]
    path.write_bytes(b"".join(ogg_page(body, number) for number, body in enumerate(pages[:2] + pages)))
    with pytest.raises(av.InvalidDataError):
        av.open(str(path))
    assert probe(path).seconds == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(read_audio(path, RATE), sine(1), atol=0.02)
    with pytest.raises(UserError, match=r"damaged, or is not audio \(\w+.*\); export"):
        read_audio(Upload(path.read_bytes()[:200]), RATE)


def test_broken_samples_are_mended_before_they_spread(tmp_path):
    sound = melody(2, 44_100)
    clean = Recording.measure(floats(tmp_path / "clean.wav", sound, 44_100))
    sound[[100, 20_000, 70_000]] = 1e30, np.nan, -np.inf
    broken = Recording.measure(floats(tmp_path / "broken.wav", sound, 44_100))
    assert (clean.repairs, broken.repairs) == ([], ["samples out of range were set to 0 (3)"])
    assert broken.lufs == pytest.approx(clean.lufs, abs=0.02)
    np.testing.assert_allclose(whole(broken), whole(clean), atol=0.2)
    with pytest.raises(UserError, match=r"samples of .*loud.wav are far beyond full scale"):
        Recording.measure(floats(tmp_path / "loud.wav", 32768 * sine(1)))


def test_channels_that_cancel_give_the_first(tmp_path):
    recording = Recording.measure(floats(tmp_path / "a.wav", np.stack([sine(1), -sine(1)], 1)))
    assert recording.channels_cancel
    assert recording.lufs == pytest.approx(-23, abs=0.1)
    np.testing.assert_allclose(whole(recording), sine(1), atol=1e-6)


def test_what_is_or_becomes_silence_is_not_turned_up(tmp_path):
    ultrasound = 0.1 * np.sin(2 * np.pi * 30_000 * np.arange(96_000) / 96_000) * np.hanning(96_000)
    for sound, rate in ((np.zeros(RATE), RATE), (sine(1, peak=1e-4), RATE), (ultrasound, 96_000)):
        recording = Recording.measure(floats(tmp_path / "a.wav", sound, rate))
        assert recording.is_silent
        assert recording.gain(-20) == 1


def test_a_quieter_copy_gets_the_same_tokens_and_keeps_its_loudness(tmp_path):
    codec = prepared_songs().tokenizer()
    loud, quiet = (encode_file(codec, floats(tmp_path / "a.wav", gain * melody(2))) for gain in (1, 0.25))
    assert (loud.codes == quiet.codes).mean() > 0.9
    assert loud.gain / quiet.gain == pytest.approx(4, rel=0.01)


def test_a_late_peak_turns_down_only_its_surroundings():
    sound = sine(3, peak=0.5)
    sound[-RATE // 2] = 2.5
    result = limited(sound, RATE)
    assert np.abs(result).max() == pytest.approx(1)
    changed = np.flatnonzero(np.abs(result - sound) > 1e-6)
    assert changed[-1] - changed[0] < 0.2 * RATE
    audible = np.abs(sound) > 0.1
    assert np.abs(np.diff(result[audible] / sound[audible])).max() < 0.01


def test_each_measure_of_fidelity_sees_its_own_fault():
    tone, noise = sine(2, 440), np.random.default_rng(0).normal(size=2 * RATE).astype(np.float32)
    noisy = fidelity(tone, 3 * (tone + 0.1 * tone.std() * noise), RATE)
    assert (noisy.si_sdr, noisy.pitch_class_kept) == (pytest.approx(20, abs=0.2), 1)
    shifted = fidelity(tone, np.roll(tone, round(RATE / 440 / 4)), RATE)
    assert shifted.si_sdr < -20 and shifted.log_mel_error < 1
    assert fidelity(tone, sine(2, 880), RATE).pitch_class_kept == 1
    half = np.concatenate([sine(1, 440), sine(1, 466)])
    assert fidelity(tone, half, RATE).pitch_class_kept == pytest.approx(0.5, abs=0.05)
