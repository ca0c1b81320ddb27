import argparse
import json
import math

from raytrainer.cli.arguments import MODEL_HELP, Parser


def eval_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="raw files to score whole, or a prepared folder; by default the model's own validation split",
    )
    parser.add_argument("--windows", type=int, metavar="N", help="score only this many windows; 0 for all")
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
    from raytrainer.api.scoring import evaluate

    scores = evaluate(
        args.model, args.data, windows=args.windows, device=args.device, precision=args.precision
    )
    if args.json:
        print(json.dumps({key: value if math.isfinite(value) else None for key, value in scores.items()}))
        return
    for key, value in scores.items():
        print(f"{key:<24}{value}" if key == "step" else f"{key:<23} {value:.4f}")
