"""`raytrainer roundtrip`: hear what a codec keeps, before training on it."""

import argparse

from raytrainer.cli.arguments import Parser


def roundtrip_arguments(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="WAV, FLAC, MP3, Ogg, Opus or M4A")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="its ending picks the format; .npy for codes"
    )
    parser.add_argument(
        "--codec",
        default="mel",
        metavar="NAME",
        help="a prepared folder or a model, snac_24khz, snac_32khz, snac_44khz, or a SNAC folder; "
        "by default mel, fitted on FILE itself",
    )
    parser.add_device()


def run_roundtrip(args: argparse.Namespace) -> None:
    from raytrainer.api.round_trip import round_trip
    from raytrainer.tokenizers.audio.sound import output_location

    out = output_location(args.out, source=args.file)
    trip = round_trip(args.file, args.codec, args.device)
    trip.sound.save(out)
    print(f"codec: {trip.codec.describe()}")
    if trip.fitted_here:
        print("fitted on: this file alone, which flatters it; give a prepared folder as --codec")
    print(f"mean log-mel error: {trip.error_db:.2f} dB")
    print(f"wrote: {out}")
