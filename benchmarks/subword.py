"""How much sooner the preset `subword` reaches the held-out loss of nanochat, on the same tokens and shape.

    python benchmarks/subword.py CHECKOUT DATA [KEY=VALUE ...] [--layers 3] [--width 192] [--steps 400]

CHECKOUT is a copy of karpathy/nanochat, and DATA a folder from `raytrainer prepare --tokenizer bpe`. nanochat
trains to its end at each of --rates, and its best loss counts; --states keeps those runs for the next time.
Its time is taken beside ours: our whole run, cut in ten, takes turns with some of its steps, which all cost
the same. The faster of its eager and its compiled form counts, less the time to compile. Both sides compute
in --precision, and KEY=VALUE changes ours.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from commands import timed
from nanochat_baseline import Baseline, Recipe
from turns import Contender, Step, whole_run

from raytrainer.data.corpus import Corpus
from raytrainer.storage import Folder

FORMS = ("compiled", "eager")
TURNS, STEPS_A_TURN = 10, 5


def baseline_loss(args: argparse.Namespace, recipe: Recipe) -> float:
    options = [f"--{name}={value}" for name, value in dataclasses.asdict(recipe).items()]
    run = (Corpus.open(Folder.at(args.data)).fingerprint[:12], *dataclasses.astuple(recipe))
    options += [f"--state={args.states / '-'.join(map(str, run))}.pt"]
    options += ["--compile"] if "compiled" in args.forms else []
    command = [sys.executable, Path(__file__).with_name("nanochat_baseline.py"), args.checkout, args.data]
    return json.loads(timed([*map(str, command), *options])[1].splitlines()[-1])["loss"]


def baseline_turns(checkout: Path, data: Path, recipe: Recipe, compiled: bool) -> Step:
    with contextlib.redirect_stdout(sys.stderr):
        run = Baseline(checkout, data, recipe, compiled)
    for _ in range(STEPS_A_TURN):  # its slow first steps must not be multiplied
        run.step()
    return lambda: [run.step() for _ in range(STEPS_A_TURN)]


def race(args: argparse.Namespace, recipe: Recipe) -> tuple[dict[str, float], float, float]:
    """nanochat's seconds by form, and our seconds and loss."""
    values = {
        "data.path": str(args.data),
        "run": {"seed": recipe.seed, "workers": 0, "device": "cpu", "threads": args.threads},
        "model": {name: getattr(recipe, name) for name in ("layers", "width", "heads", "context")},
        "train.precision": recipe.precision,
        **dict(pair.split("=", 1) for pair in args.keys),
    }
    with contextlib.ExitStack() as stack:

        def contender(*making: Any) -> Contender:
            return stack.enter_context(Contender(args.threads, *making))

        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = contender(whole_run, "subword", values, scratch, TURNS)
        forms = [
            contender(baseline_turns, args.checkout, args.data, recipe, f == "compiled") for f in args.forms
        ]
        own, *theirs = zip(*([one.step()[0] for one in (ours, *forms)] for _ in range(TURNS)), strict=True)
        whole = (statistics.mean(turns) / STEPS_A_TURN * recipe.steps for turns in theirs)
        return dict(zip(args.forms, whole, strict=True)), sum(own), ours.step()[1]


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
    losses = []
    for rate in args.rates:
        losses.append(baseline_loss(args, dataclasses.replace(recipe, rate=rate)))
        print(f"nanochat at the rate {rate}: loss {losses[-1]:.4f} after {recipe.steps} steps", flush=True)

    theirs, seconds, loss = race(args, recipe)
    print(f"subword: loss {loss:.4f} in {seconds:.1f} s")
    for form, taken in theirs.items():
        print(f"nanochat, {form}: {taken:.1f} s, which is {taken / seconds:.2f} times ours")
    lead = min(theirs.values()) / seconds
    print(f"{lead:.2f} times sooner" if loss <= min(losses) else "not reached; raise train.steps")


if __name__ == "__main__":
    main()
