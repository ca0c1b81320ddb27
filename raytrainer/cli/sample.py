"""`raytrainer sample`: the prompt and its continuation, printed as they are written."""

import argparse
from pathlib import Path

from raytrainer.cli.arguments import MODEL_HELP, Parser
from raytrainer.errors import UserError

_SAMPLE_KEYS = {
    "max_tokens": (int, "N", "the most tokens to generate"),
    "temperature": (float, "T", "below 1 favours likely tokens; 0 is greedy"),
    "top_k": (int, "K", "keep only this many of the likeliest tokens; 0 keeps all"),
    "top_k_start": (int, "K", "start top-k here, and ease it to --top-k"),
    "top_k_tokens": (int, "N", "the generated tokens over which top-k eases"),
    "top_p": (float, "P", "keep the likeliest tokens that add up to this probability"),
    "min_p": (float, "P", "keep tokens with at least this share of the top token's probability"),
}


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", metavar="TEXT", default="", help="the text to continue")
    parser.add_argument("--stop", metavar="TEXT", action="append", help="end before this; may be repeated")
    parser.add_argument("--seed", metavar="S", type=int, help="makes the text repeatable")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write to this file instead")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda", "mps"])
    sampler = parser.add_argument_group("sampler", "The defaults are the model's own sample keys.")
    for key, (kind, metavar, text) in _SAMPLE_KEYS.items():
        sampler.add_argument(f"--{key.replace('_', '-')}", type=kind, metavar=metavar, help=text)


def run(args: argparse.Namespace) -> None:
    from raytrainer.generation.loaded import load

    options = {key: getattr(args, key) for key in (*_SAMPLE_KEYS, "seed", "stop")}
    pieces = load(args.model, args.device).stream(args.prompt, **options)
    if args.out is None:
        print(args.prompt, end="", flush=True)
        for piece in pieces:
            print(piece, end="", flush=True)
        print()
        return
    try:
        with args.out.open("w", encoding="utf-8", newline="") as file:
            file.write(args.prompt)
            file.writelines(pieces)
    except OSError as error:
        raise UserError(f"cannot write {args.out} ({error.strerror}); choose another --out") from None
