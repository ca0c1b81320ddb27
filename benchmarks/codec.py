"""The built-in codec on a folder of audio: its error on held-out tracks, its time and its memory.

    python benchmarks/codec.py /usr/share/games/singularity/music --listen /tmp/round-trips

Every fourth track is held out. The error is `log_mel_error` between the whole track and its decoded sound.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np

from raytrainer.audio.codecs.mel import MelCodec, MelSettings
from raytrainer.audio.io import read_audio, stream_audio, write_audio
from raytrainer.audio.sound import spectrogram_png
from raytrainer.audio.spectrum import log_mel_error
from raytrainer.audio.tracks import excerpts
from raytrainer.data.files import AUDIO_SUFFIXES

VARIANTS = {
    "default": MelSettings(),
    "coarse": MelSettings.coarse(),
    "fine": MelSettings.fine(),
    "coarse-small": MelSettings.coarse(4, 256),
    "fine-small": MelSettings.fine(4, 256),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variant", choices=VARIANTS, default="default")
    parser.add_argument("--listen", type=Path, help="a folder for excerpts and spectrograms of round trips")
    options = parser.parse_args()
    tracks = sorted(path for path in options.folder.rglob("*") if path.suffix.lower() in AUDIO_SUFFIXES)
    if len(tracks) < 3:
        parser.error(f"{options.folder} needs at least 3 audio files")
    held_out = tracks[2::4]
    training = [track for track in tracks if track not in held_out]
    settings = VARIANTS[options.variant]
    rate = settings.sample_rate

    started = time.perf_counter()
    codec = MelCodec.fit(excerpts(training, rate), settings)
    fitted = time.perf_counter()
    codes = {track: codec.encode(stream_audio(track, rate)) for track in tracks}
    encoded = time.perf_counter()
    minutes = sum(map(len, codes.values())) / codec.groups_per_second / 60
    tokens_per_s = codec.groups_per_second * codec.layout.group_tokens
    print(f"{len(tracks)} tracks, {minutes:.1f} minutes, {tokens_per_s:.0f} tokens a second")
    print(f"read and fit {fitted - started:.1f} s, read and encode {encoded - fitted:.1f} s")
    print(f"peak memory {peak_memory_gb():.2f} GB")

    errors = [report_round_trip(codec, track, codes[track], options.listen) for track in held_out]
    print(f"mean log-mel error on held-out tracks: {np.mean(errors):.2f} dB")
    report_predictability(codec, [codes[track] for track in training], [codes[track] for track in held_out])


def report_round_trip(codec: MelCodec, track: Path, codes: np.ndarray, listen: Path | None) -> float:
    rate = codec.sample_rate
    original = read_audio(track, rate)
    started = time.perf_counter()
    rebuilt = codec.decode(codes, samples=len(original))
    speed = len(original) / rate / (time.perf_counter() - started)
    error = log_mel_error(original, rebuilt, rate)
    print(f"  {track.name}: {error:.2f} dB, decoded at {speed:.0f} times real time")
    if listen:
        middle = slice(len(original) // 2, len(original) // 2 + 10 * rate)
        one_then_other = np.concatenate([original[middle], rebuilt[middle]])
        write_audio(listen / f"{track.stem}.wav", one_then_other, rate)
        (listen / f"{track.stem}.png").write_bytes(spectrogram_png(one_then_other, rate))
    return error


def report_predictability(codec: MelCodec, training: list[np.ndarray], held_out: list[np.ndarray]) -> None:
    """Held-out bits a code from counts: alone, and mixed evenly with counts given the level's last code."""
    size = codec.layout.codebook_size
    for level in range(codec.layout.levels):
        columns = codec.layout.column_levels == level
        seen, new = (np.concatenate(split)[:, columns].ravel() for split in (training, held_out))
        unigram = (np.bincount(seen, minlength=size) + 1) / (len(seen) + size)
        pairs = np.tile(unigram, (size, 1))
        np.add.at(pairs, (seen[:-1], seen[1:]), 1)
        bigram = (pairs[new[:-1], new[1:]] / pairs.sum(1)[new[:-1]] + unigram[new[1:]]) / 2
        print(
            f"  level {level}: unigram {-np.log2(unigram[new]).mean():.2f} bits, "
            f"bigram {-np.log2(bigram).mean():.2f}, of {np.log2(size):.0f}"
        )


def peak_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


if __name__ == "__main__":
    main()
