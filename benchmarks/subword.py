"""How much sooner the preset `subword` reaches the held-out loss of nanochat, on the same tokens and shape.

    python benchmarks/subword.py CHECKOUT DATA [KEY=VALUE ...] [--layers 3] [--width 192] [--steps 400]

CHECKOUT is a copy of karpathy/nanochat, and DATA a folder from `raytrainer prepare --tokenizer bpe`. Both
sides train to their end for the loss, nanochat at each of --rates, and its best counts. --states keeps those
runs, so that an interrupted benchmark goes on. Then both take steps in turns, and a run's time is its steps
times their mean. The faster of nanochat's eager and compiled form counts, less the time to compile.
Both sides compute in --precision, and KEY=VALUE changes ours.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

from commands import timed
from nanochat_baseline import Baseline, Recipe
from turns import Step, ratio, start_run, take_turns

import raytrainer
from raytrainer.data.corpus import Corpus
from raytrainer.storage import Folder

FORMS = ("compiled", "eager")
TURNS, STEPS_A_TURN = 10, 2


def kept(args: argparse.Namespace, *parts: object) -> Path:
    """The place in --states of a run on this data."""
    return args.states / "-".join(map(str, (Corpus.open(Folder.at(args.data)).fingerprint[:12], *parts)))


def baseline_loss(args: argparse.Namespace, recipe: Recipe) -> float:
    options = [f"--{name}={value}" for name, value in dataclasses.asdict(recipe).items()]
    options += [f"--state={kept(args, *dataclasses.astuple(recipe))}.pt"]
    options += ["--compile"] if "compiled" in args.forms else []
    command = [sys.executable, Path(__file__).with_name("nanochat_baseline.py"), args.checkout, args.data]
    return json.loads(timed([*map(str, command), *options])[1].splitlines()[-1])["loss"]


def our_run(args: argparse.Namespace, recipe: Recipe) -> tuple[raytrainer.Config, float]:
    """Train the preset, and return its resolved config and its last loss over all held-out windows."""
    values = {
        "data.path": str(args.data),
        "run": {"seed": recipe.seed, "workers": 0, "device": "cpu", "threads": args.threads},
        "model": {name: getattr(recipe, name) for name in ("layers", "width", "heads", "context")},
        "train": {"batch_size": recipe.batch, "precision": recipe.precision},
        "eval": {"every": 10**9, "windows": 16},  # only the end is compared
        "sample.count": 0,
    }
    config = raytrainer.load_config("subword", values).with_values(dict(k.split("=", 1) for k in args.keys))
    folder = kept(args, "subword", zlib.crc32(config.to_yaml().encode()))
    if raytrainer.train(config.with_values({"run.dir": str(folder)})).state != "finished":
        sys.exit("stopped; the same command goes on")
    last = max((folder / "checkpoints").glob("step-*"))
    return raytrainer.load_config(folder / "config.yaml"), raytrainer.evaluate(last, windows=0)["val/loss"]


def baseline_turns(checkout: Path, data: Path, recipe: Recipe, compiled: bool) -> Step:
    with contextlib.redirect_stdout(sys.stderr):
        run = Baseline(checkout, data, recipe, compiled)
    return lambda: [run.step() for _ in range(STEPS_A_TURN)]


def our_turns(values: dict[str, Any], folder: Path) -> Step:
    """The run in miniature, so that the same share of its steps takes the whole softmax."""
    _, steps = start_run(None, values | {"train.steps": TURNS * STEPS_A_TURN}, folder)
    _, uncounted = start_run(None, values | {"train.steps": TURNS * STEPS_A_TURN}, folder)
    turns = iter([uncounted] + [steps] * TURNS)

    def turn() -> None:
        run = next(turns)
        for _ in range(STEPS_A_TURN):
            next(run)

    return turn


def race(args: argparse.Namespace, recipe: Recipe, config: raytrainer.Config) -> dict[str, list[float]]:
    """By contender, the seconds of a whole run at the pace of each turn."""
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            form: (baseline_turns, args.checkout, args.data, recipe, form == "compiled")
            for form in args.forms
        }
        contenders["subword"] = (our_turns, config.flat(), Path(scratch))
        timings = take_turns(contenders, args.threads, TURNS)
    steps = dict.fromkeys(args.forms, recipe.steps) | {"subword": config.train.steps}
    return {
        name: [s * steps[name] / STEPS_A_TURN for s in timing.seconds] for name, timing in timings.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    shared = [field for field in dataclasses.fields(Recipe) if field.name != "rate"]
    for field in shared:
        parser.add_argument(f"--{field.name}", type=field.type, default=field.default)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.6, 1.2, 2.2], help="times its own")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--threads", type=int, default=1, help="the same for every contender")
    parser.add_argument("--states", type=Path, default=Path(tempfile.gettempdir(), "nanochat-runs"))
    args = parser.parse_intermixed_args()
    if not (args.checkout / "nanochat" / "gpt.py").is_file():
        parser.error(f"{args.checkout} is not a checkout of karpathy/nanochat")
    args.states.mkdir(parents=True, exist_ok=True)

    recipe = Recipe(**{field.name: getattr(args, field.name) for field in shared})
    config, loss = our_run(args, recipe)
    print(f"subword: loss {loss:.4f} after {config.train.steps} steps", flush=True)
    losses = []
    for rate in args.rates:
        losses.append(baseline_loss(args, dataclasses.replace(recipe, rate=rate)))
        print(f"nanochat at the rate {rate}: loss {losses[-1]:.4f} after {recipe.steps} steps", flush=True)

    paces = race(args, recipe, config)
    seconds = {name: statistics.mean(turns) for name, turns in paces.items()}
    print("seconds:", ", ".join(f"{name} {taken:.1f}" for name, taken in seconds.items()))
    faster = min(args.forms, key=seconds.__getitem__)
    print(f"{faster} over subword, turn by turn: {ratio(paces[faster], paces['subword'])}")
    lead = seconds[faster] / seconds["subword"]
    print(f"{lead:.2f} times sooner" if loss <= min(losses) else "not reached; raise train.steps")


if __name__ == "__main__":
    main()
