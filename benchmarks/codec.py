"""What each codec keeps of the held-out tracks of a folder, and how fast it works.

    python benchmarks/codec.py /usr/share/hyperrogue/music mel mimi:4 mimi:8 mimi:16 --listen /tmp/round-trips

The figures are those of `raytrainer roundtrip`, as means over excerpts of 6 s. `mel` is fitted on the other
tracks. --steadiness also counts the codes that a lower volume, or encoding in pieces, leaves as they were.
"""

import argparse
import io
import time
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from raytrainer.audio.codecs.named import TARGET_LUFS, choose_codec
from raytrainer.audio.fidelity import fidelity
from raytrainer.audio.io import Upload, write_audio
from raytrainer.audio.recording import encode_file
from raytrainer.audio.sound import spectrogram_png
from raytrainer.audio.tracks import Library, excerpts
from raytrainer.data.files import find_files
from raytrainer.tokenizers.codec import Codec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("codecs", nargs="+")
    parser.add_argument("--seconds", type=float, default=54, help="of excerpts in all")
    parser.add_argument("--steadiness", action="store_true")
    parser.add_argument("--listen", type=Path, help="a folder for the round trips and their spectrograms")
    options = parser.parse_args()
    sides = Library(find_files([options.folder]), str(options.folder)).split(0.2)
    clips = {
        split: partial(excerpts, [track.path for track in tracks], target_lufs=TARGET_LUFS)
        for split, tracks in sides.items()
    }
    for name in options.codecs:
        codec = choose_codec(name, TARGET_LUFS)
        if not isinstance(codec, Codec):
            started = time.perf_counter()
            codec = codec.for_recordings(clips["train"])
            codec.target_lufs = TARGET_LUFS
            print(f"fitted in {time.perf_counter() - started:.0f} s")
        originals = list(clips["val"](codec.sample_rate, options.seconds))
        print(codec.describe())
        report_round_trips(codec, originals, options.listen)
        if options.steadiness:
            report_steadiness(codec, np.concatenate(originals[:3]))


def report_round_trips(codec: Codec, originals: list[np.ndarray], listen: Path | None) -> None:
    rate = codec.sample_rate
    codec.encode(originals[0][:rate])  # loads its weights
    times = [time.perf_counter()]
    codes = [codec.encode(sound) for sound in originals]
    times.append(time.perf_counter())
    rebuilt = [codec.decode(its, samples=len(sound)) for its, sound in zip(codes, originals, strict=True)]
    speeds = sum(map(len, originals)) / rate / np.diff([*times, time.perf_counter()])
    means = np.mean([fidelity(*pair, rate) for pair in zip(originals, rebuilt, strict=True)], axis=0)
    print("  log-mel error {:.2f} dB, SI-SDR {:.1f} dB, pitch class kept {:.0%}".format(*means))
    print("  encodes at {:.0f} and decodes at {:.0f} times real time".format(*speeds), flush=True)
    if listen:
        in_turn = np.concatenate([originals[0], rebuilt[0]])
        write_audio(listen / f"{codec.alias}.wav", in_turn, rate)
        (listen / f"{codec.alias}.png").write_bytes(spectrogram_png(in_turn, rate))


def report_steadiness(codec: Codec, sound: np.ndarray) -> None:
    def from_file(samples: np.ndarray) -> np.ndarray:
        soundfile.write(file := io.BytesIO(), samples, codec.sample_rate, "FLOAT", format="WAV")
        return encode_file(codec, Upload(file.getvalue())).codes

    codes, usual = codec.encode(sound), codec.piece_groups
    print(
        f"  12 dB quieter, {np.mean(codec.encode(sound / 4) == codes):.1%} of the codes stay, "
        f"and {np.mean(from_file(sound / 4) == from_file(sound)):.1%} with loudness normalised"
    )
    codec.piece_groups = len(codes)
    print(f"  in one piece, not {-(-len(codes) // usual)}, {np.mean(codec.encode(sound) == codes):.1%} stay")


if __name__ == "__main__":
    main()
