"""The commands that come before training: `prepare` and `roundtrip`."""

import argparse

from raytrainer.cli.arguments import Parser
from raytrainer.config import Config, load_config
from raytrainer.stdio import echo

_CODECS = (
    "mimi, encodec or dac (mimi:4 for 4 codebooks), snac_24khz, snac_32khz, snac_44khz, a codec's folder, "
    "or a prepared folder or model whose codec is reused"
)


def prepare_arguments(parser: Parser) -> None:
    data = Config().data
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="files, folders, globs or URIs: of text, JSON, CSV, Parquet, Arrow, audio, or token shards",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder, or its URI")
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="for text: byte (default), char, bpe, or a Hugging Face name or file; "
        f"for audio: mel (default), {_CODECS}; "
        "for a coarse and a fine stream: paired",
    )
    parser.add_argument(
        "--vocab-size", default=data.vocab_size, metavar="N", help="of bpe (default %(default)s)"
    )
    parser.add_argument(
        "--val-path",
        "--data.val_path",
        dest="val_path",
        metavar="PATH",
        help="text files to validate on, whole; nothing is then held out",
    )
    parser.add_argument(
        "--val-fraction",
        default=data.val_fraction,
        metavar="F",
        help="the share held out (default %(default)s)",
    )
    parser.add_argument(
        "--column",
        "--data.column",
        dest="column",
        metavar="NAME",
        help="of records and tables, the field of the text, or QUESTION,ANSWER (default: the obvious one)",
    )
    parser.add_argument(
        "--chat-template",
        "--data.chat_template",
        dest="chat_template",
        metavar="FILE|MODEL",
        help="the template to write chats in (default: the tokenizer's own, else plain lines)",
    )
    parser.add_argument(
        "--tags",
        "--data.tags",
        dest="tags",
        metavar="SOURCE",
        help="of music, tag each track by its folders, its metadata, folders,metadata, or a CSV file",
    )
    parser.add_argument(
        "--normalize-loudness",
        "--data.normalize_loudness",
        dest="normalize_loudness",
        default=True,
        metavar="BOOL",
        help="of music, bring each track to -20 LUFS (default true)",
    )
    parser.add_argument(
        "--encoding",
        "--data.encoding",
        dest="encoding",
        metavar="NAME",
        help="of the files that are not Unicode, such as cp1252",
    )
    parser.add_argument(
        "--max-bad-records",
        "--data.max_bad_records",
        dest="max_bad_records",
        default=data.max_bad_records,
        metavar="N",
        help="how many malformed records may be skipped and listed (default %(default)s)",
    )
    parser.add_argument(
        "--special-tokens",
        "--data.special_tokens",
        dest="special_tokens",
        nargs="?",
        const=True,
        default=False,
        metavar="BOOL",
        help="read the spelling of a special token, such as <|endoftext|>, as that token",
    )
    for flag, default, metavar, text in (
        ("--coarse", data.coarse, "SHAPE", "the coarse stream's CODEBOOKSxCODES or codec"),
        ("--fine", data.fine, "SHAPE", "the fine stream's CODEBOOKSxCODES or codec"),
        ("--frame-ratio", data.frame_ratio, "N", "fine frames to a coarse one"),
    ):
        parser.add_argument(flag, metavar=metavar, help=f"{text} (default {default}); implies paired")
    parser.add_argument(
        "--run.workers",
        dest="workers",
        type=int,
        metavar="N",
        help="Ray Data tasks at once, by default one for each CPU; 0 works in this process",
    )


def run_prepare(args: argparse.Namespace) -> None:
    from raytrainer.api.data import prepare

    corpus = prepare(
        args.inputs,
        args.out,
        tokenizer=args.tokenizer,
        val_path=args.val_path,
        val_fraction=args.val_fraction,
        vocab_size=args.vocab_size,
        column=args.column,
        encoding=args.encoding,
        chat_template=args.chat_template,
        max_bad_records=args.max_bad_records,
        special_tokens=args.special_tokens,
        tags=args.tags,
        normalize_loudness=args.normalize_loudness,
        coarse=args.coarse,
        fine=args.fine,
        frame_ratio=args.frame_ratio,
        workers=args.workers,
    )
    preset, alias = corpus.tokenizer().preset, corpus.manifest["tokenizer"].get("alias")
    if alias and load_config(preset).data.tokenizer not in (None, alias):
        preset += f" --data.tokenizer {alias}"
    echo(f"{corpus.describe()}\nNext:\n  raytrainer train {preset} --data.path {corpus.folder}")


def roundtrip_arguments(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="an audio file, or a video with sound")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help="its ending picks the format; .npy for codes"
    )
    parser.add_argument(
        "--codec",
        default="mel",
        metavar="NAME",
        help=f"{_CODECS}; by default mel, fitted on FILE itself",
    )
    parser.add_device()


def run_roundtrip(args: argparse.Namespace) -> None:
    from raytrainer.api.round_trip import round_trip
    from raytrainer.audio.sound import output_location

    out = output_location(args.out, source=args.file)
    trip = round_trip(args.file, args.codec, args.device)
    trip.sound.save(out)
    echo(f"codec: {trip.codec.describe()}")
    if trip.fitted_here:
        echo("fitted on: this file alone, which flatters it; give a prepared folder as --codec")
    echo(f"mean log-mel error: {trip.error_db:.2f} dB")
    echo(f"SI-SDR: {trip.fidelity.si_sdr:.1f} dB")
    echo(f"dominant pitch class kept: {trip.fidelity.pitch_class_kept:.0%}")
    echo(f"wrote: {out}")
