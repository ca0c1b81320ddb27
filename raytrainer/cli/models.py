"""The commands `eval` and `export`."""

import argparse
import json
import math

from raytrainer.cli.arguments import MODEL_HELP, Parser
from raytrainer.stdio import echo


def eval_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="raw files to score whole, or a prepared folder; by default the model's own validation split",
    )
    parser.add_argument("--windows", type=int, metavar="N", help="score only this many windows; 0 for all")
    parser.add_argument(
        "--prompts", type=int, metavar="N", help="of music, measure this many continuations; 0 for none"
    )
    parser.add_device()
    parser.add_argument(
        "--precision",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="bfloat16 converts the weights, which halves their memory",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object, with the keys of metrics.jsonl"
    )


def run_eval(args: argparse.Namespace) -> None:
    from raytrainer.api.evaluation import evaluate

    scores = evaluate(
        args.model,
        args.data,
        windows=args.windows,
        prompts=args.prompts,
        device=args.device,
        precision=args.precision,
    )
    if args.json:
        echo(json.dumps({key: value if math.isfinite(value) else None for key, value in scores.items()}))
        return
    for key, value in scores.items():
        real = scores.get(key.replace("music/", "music_real/")) if key.startswith("music/") else None
        beside = "" if real is None else f"  (real music through the codec: {real:.4f})"
        if not key.startswith("music_real/"):
            echo(f"{key:<24}{value}" if key == "step" else f"{key:<23} {value:.4f}{beside}")


def export_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("raytrainer", "hf", "gguf", "peft"),
        default="raytrainer",
        help="raytrainer (the default) holds any model; hf is for transformers and vLLM; "
        "gguf is for llama.cpp and Ollama; "
        "peft holds only the adapter of a LoRA run, which the others merge",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="the weights' type; by default the one that the model came in",
    )
    parser.add_argument(
        "--quantize", choices=("q8_0", "q4_0", "f16"), help="for gguf, the matrices' type in place of --dtype"
    )
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload to this Hub repository, with HF_TOKEN")
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    group = parser.add_argument_group("what a nanoGPT-style .pt file may not say about itself")
    for key, metavar, text in (
        ("model.heads", "N", "its attention heads"),
        ("model.mlp", "KIND", "geglu or swiglu, if its MLP is gated"),
        ("data.tokenizer", "NAME", "byte, char (with --data.path), or a Hugging Face name or file"),
        ("data.path", "PATH", "the data that it was trained on, raw or prepared"),
    ):
        group.add_argument(f"--{key}", metavar=metavar, default=argparse.SUPPRESS, help=text)


def run_export(args: argparse.Namespace) -> None:
    from raytrainer.api.export import export

    echo(
        export(
            args.model,
            args.out,
            args.format,
            dtype=args.dtype,
            quantize=args.quantize,
            push=args.push,
            private=not args.public,
            values=args.keys,
        )
    )
