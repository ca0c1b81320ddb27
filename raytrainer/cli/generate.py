"""The commands that generate from a model: `sample` and `serve`."""

import argparse
import contextlib
import dataclasses
import itertools
import json
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

from raytrainer.cli.arguments import MODEL_HELP, Parser, offer
from raytrainer.config.schema import field_help
from raytrainer.errors import UserError
from raytrainer.serving.settings import ServeSettings
from raytrainer.stdio import echo, echo_generated, say
from raytrainer.storage import output_folder
from raytrainer.storage.folder import write_file

if TYPE_CHECKING:
    from raytrainer.generation.model import Model

_METAVARS = {"name": "NAME", "host": "H", "port": "P", "device": "auto|cpu|cuda|mps", "quantize": "int8"}


_SAMPLE_KEYS = {
    "max_tokens": (int, "N", "the most tokens to generate"),
    "temperature": (float, "T", "below 1 favours likely tokens; 0 is greedy"),
    "top_k": (int, "K", "keep only this many of the likeliest tokens; 0 keeps all"),
    "top_k_start": (int, "K", "start top-k here, and ease it to --top-k"),
    "top_k_tokens": (int, "N", "the generated tokens over which top-k eases"),
    "top_p": (float, "P", "keep the likeliest tokens that add up to this probability"),
    "min_p": (float, "P", "keep tokens with at least this share of the top token's probability"),
}


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text.removeprefix("\ufeff")), dict):
            return value
    raise argparse.ArgumentTypeError(f"""it takes a JSON object, as in '{{"key": 1}}', not {text!r:.80}""")


_TEXT_OPTIONS = {
    "frequency_penalty": (float, "X", "lower a token's logit by this for each time that it has been written"),
    "presence_penalty": (float, "X", "lower a token's logit by this once it has been written"),
    "repetition_penalty": (float, "X", "above 1 discourages the tokens of the prompt and the output"),
    "logit_bias": (json_object, "JSON", """add to the logits of token ids, as in '{"504": -100}'"""),
    "json_schema": (json_object, "JSON", "write only JSON that is valid for this schema"),
}

_MUSIC_OPTIONS = {
    "guidance": "how hard the tags steer: 0 not at all, 1 as in training, and more exaggerates them",
    "match_guidance": "how closely the music follows its earlier bars: 0 not at all, 1 as in training",
}


def sample_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", metavar="TEXT", default="", help="the text to continue")
    parser.add_argument(
        "--prompt-audio", metavar="FILE", help="the audio, or the .npy of codes, to go on from"
    )
    parser.add_argument("--seconds", metavar="S", type=float, help="how much new sound to generate")
    parser.add_argument(
        "--out", metavar="FILE", help="write to this file; for sound, its ending picks the format"
    )
    add_generation_arguments(parser)
    music = parser.add_argument_group("music only")
    music.add_argument(
        "--tags", metavar="TAG,TAG", action="append", help="steer towards these tags; may be repeated"
    )
    for key, text in _MUSIC_OPTIONS.items():
        music.add_argument(f"--{key.replace('_', '-')}", type=float, metavar="X", help=text)


def add_generation_arguments(parser: Parser) -> None:
    """Add the flags that `sample` and `chat` share."""
    parser.add_argument("--stop", metavar="TEXT", action="append", help="end before this; may be repeated")
    parser.add_argument("--seed", metavar="S", type=int, help="makes the result repeatable")
    parser.add_device()
    parser.add_argument("--quantize", choices=["int8"], help="store the matrices in 8 bits, on a CPU")
    parser.add_argument(
        "--context", metavar="N", type=int, help="read at most this many tokens at a time, which saves memory"
    )
    sampler = parser.add_argument_group("sampler", "The defaults are the model's own sample keys.")
    for group, options in ((sampler, _SAMPLE_KEYS), (parser.add_argument_group("text only"), _TEXT_OPTIONS)):
        for key, (kind, metavar, text) in options.items():
            group.add_argument(f"--{key.replace('_', '-')}", type=kind, metavar=metavar, help=text)


def sampler_options(args: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in (*_SAMPLE_KEYS, *_TEXT_OPTIONS, "seed", "stop")}


def run_sample(args: argparse.Namespace) -> None:
    from raytrainer.generation.model import load

    model = load(args.model, args.device, args.quantize, args.context)
    (_write_sound if model.makes_sound else _write_text)(model, args, sampler_options(args))


def _write_sound(model: "Model", args: argparse.Namespace, options: dict[str, Any]) -> None:
    from tqdm import tqdm

    from raytrainer.audio.sound import output_location, require_decodable

    if options.pop("stop") or args.prompt:
        raise UserError("this model makes sound, so it takes no --prompt or --stop; use --prompt-audio")
    for key in _TEXT_OPTIONS:
        if options.pop(key) is not None:
            raise UserError(
                f"this model makes sound, and --{key.replace('_', '-')} is for text; leave it out"
            )
    options |= {key: getattr(args, key) for key in ("tags", *_MUSIC_OPTIONS)}
    codec = model.sound_task.output_codec
    numbered = (f"sample-{n}{'.wav' if codec else '.npy'}" for n in itertools.count(1))
    unused = (name for name in numbered if not output_folder(name).exists())
    out = output_location(args.out or next(unused), args.prompt_audio)
    require_decodable(out, codec)
    with tqdm(unit=" tokens", leave=False, disable=None) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        sound = model.generate_sound(args.prompt_audio, seconds=args.seconds, on_progress=show, **options)
    sound.save(out)
    echo(str(out))


def _write_text(model: "Model", args: argparse.Namespace, options: dict[str, Any]) -> None:
    if args.prompt_audio or any(
        getattr(args, key) is not None for key in ("seconds", "tags", *_MUSIC_OPTIONS)
    ):
        raise UserError("this model writes text, so use --prompt and --max-tokens, not the audio options")
    pieces = model.stream(args.prompt, **options)
    if args.out is None:
        for piece in itertools.chain([args.prompt], pieces, ["\n"]):
            echo_generated(piece)
        return
    out = output_folder(args.out)
    if not out.is_local:
        out.parent.require_writable("--out")
        write_file(str(out), "".join([args.prompt, *pieces]).encode())
        return
    try:
        with out.path.open("w", encoding="utf-8", newline="") as file:
            file.write(args.prompt)
            file.writelines(pieces)
    except OSError as error:
        raise UserError(f"cannot write {args.out} ({error.strerror}); choose another --out") from None


def serve_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    fields = {field.name: field for field in dataclasses.fields(ServeSettings)}
    for name, text in field_help(ServeSettings):
        flag, default = f"--{name.replace('_', '-')}", fields[name].default
        if default is False:
            parser.add_argument(flag, action="store_true", help=text)
        else:
            shown = "" if default is None else f" Default: {default}."
            metavar = _METAVARS.get(name, "N")
            offer(
                parser.add_argument(flag, metavar=metavar, default=default, help=text + shown),
                fields[name].type,
            )
    parser.add_argument("--ray-logs", action="store_true", help="Show Ray's own log lines.")


def run_serve(args: argparse.Namespace) -> None:
    from raytrainer.api.serving import serve

    settings = {field.name: getattr(args, field.name) for field in dataclasses.fields(ServeSettings)}
    name = ServeSettings(**settings).served_name
    with contextlib.ExitStack() as running:
        try:
            url = running.enter_context(serve(ray_logs=args.ray_logs, **settings))
        except KeyboardInterrupt:
            say("stopped before the server was up", sys.stderr)
            raise
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            say(f"serving {name} at {url}/v1, with a playground at {url}; Ctrl-C stops it", sys.stdout)
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            say("stopping", sys.stderr)
