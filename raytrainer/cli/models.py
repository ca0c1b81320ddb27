"""The commands `eval` and `export`."""

import argparse
import json
import math
from collections.abc import Mapping

from raytrainer.cli.arguments import MODEL_HELP, Parser
from raytrainer.stdio import echo, one_line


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
    parser.add_argument(
        "--compare", metavar="MODEL", help="also give this model's bits per byte on the same text"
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
    group = parser.add_argument_group("benchmarks")
    group.add_argument(
        "--benchmark",
        metavar="NAME_OR_FILE",
        nargs="+",
        action="extend",
        default=[],
        help="arc_easy, piqa, hellaswag, lambada, gsm8k, or a JSON Lines or CSV file of your own",
    )
    group.add_argument("--limit", type=int, metavar="N", help="score only the first N items of each")
    group.add_argument(
        "--shots",
        type=int,
        metavar="N",
        help="few-shot examples before each item; by default 5 for gsm8k, else 0",
    )
    group.add_argument("--chat", action="store_true", help="ask through the model's chat template")
    group.add_argument(
        "--max-tokens", type=int, metavar="N", help="the longest generated answer; by default 256"
    )
    group.add_argument("--save-items", metavar="FILE.jsonl", help="write each item's result to this file")
    group.add_argument(
        "--workers", type=int, default=0, metavar="N", help="share the items among this many Ray workers"
    )


def run_eval(args: argparse.Namespace) -> None:
    from raytrainer.api.evaluation import evaluate

    scores = evaluate(
        args.model,
        args.data,
        windows=args.windows,
        prompts=args.prompts,
        compare=args.compare,
        benchmarks=args.benchmark,
        limit=args.limit,
        shots=args.shots,
        chat=args.chat,
        max_tokens=args.max_tokens,
        save_items=args.save_items,
        workers=args.workers,
        device=args.device,
        precision=args.precision,
    )
    if args.json:
        echo(json.dumps({key: value if math.isfinite(value) else None for key, value in scores.items()}))
        return
    rows = {one_line(key): shown for key in scores if (shown := _shown(key, scores))}
    width = max(23, *map(len, rows))
    for key, shown in rows.items():
        echo(f"{key:<{width}} {shown}")


_BESIDE = {
    "music": ("music_real", "real music through the codec"),
    "fine": ("fine_coarse", "the coarse stream alone"),
}
_SHOWN_BESIDE = tuple(f"{section}/" for section, _ in _BESIDE.values())


def _shown(key: str, scores: Mapping[str, float]) -> str | None:
    """A metric's value, with what belongs beside it. None for one that stands beside another."""
    if key.startswith(_SHOWN_BESIDE) or (key.endswith("_stderr") and key.removesuffix("_stderr") in scores):
        return None
    if key == "step" or (key.startswith("bench/") and key.endswith("/items")):
        return str(scores[key])
    error = scores.get(f"{key}_stderr")
    section, _, name = key.partition("/")
    other, label = _BESIDE.get(section, ("", ""))
    beside = scores.get(f"{other}/{name}")
    return (
        f"{scores[key]:.4f}"
        + ("" if error is None else f" +/- {error:.4f}")
        + ("" if beside is None else f"  ({label}: {beside:.4f})")
    )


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
