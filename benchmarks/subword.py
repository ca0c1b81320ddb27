"""How much sooner the preset `subword` reaches the held-out loss of nanochat, on the same tokens and shape.

    python benchmarks/subword.py CHECKOUT DATA [KEY=VALUE ...] [--layers 3] [--width 192] [--steps 400]

CHECKOUT is a copy of karpathy/nanochat, and DATA a folder from `raytrainer prepare --tokenizer bpe`. nanochat
runs whole at each of --rates, and its best loss counts; --states keeps those runs for the next time. Its time
is taken beside ours: our whole run, cut in twenty, takes turns with some of its steps, which all cost the
same. The faster of its eager and its compiled form counts, less the time to compile. KEY=VALUE changes ours.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path

from commands import timed
from nanochat_baseline import Baseline, Recipe
from turns import Contender, Step, whole_run

from raytrainer.data.corpus import Corpus
from raytrainer.storage import Folder

TURNS, FORMS = 20, ("compiled", "eager")


def baseline_turns(checkout: Path, data: Path, recipe: Recipe, compiled: bool) -> Step:
    with contextlib.redirect_stdout(sys.stderr):
        run = Baseline(checkout, data, recipe, compiled)
    for _ in range(3):  # its slow first steps must not be multiplied
        run.step()
    return run.step


def baseline_loss(args: argparse.Namespace, recipe: Recipe) -> float:
    fingerprint = Corpus.open(Folder.at(args.data)).fingerprint[:12]
    state = args.states / f"{fingerprint}-{'-'.join(map(str, dataclasses.astuple(recipe)))}.pt"
    options = [f"--{name}={value}" for name, value in dataclasses.asdict(recipe).items()]
    script = Path(__file__).with_name("nanochat_baseline.py")
    command = [sys.executable, script, args.checkout, args.data, "--compile", f"--state={state}", *options]
    return json.loads(timed(list(map(str, command)))[1].splitlines()[-1])["loss"]


def race(args: argparse.Namespace, recipe: Recipe) -> tuple[dict[str, float], float, float, int]:
    """nanochat's seconds by form, and our seconds, loss and steps."""
    values = {
        "data.path": args.data,
        "run.seed": recipe.seed,
        "model": {"layers": recipe.layers, "width": recipe.width, "heads": recipe.heads},
        "model.context": recipe.context,
        **dict(pair.split("=", 1) for pair in args.keys),
    }
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(Contender(args.threads, whole_run, "subword", values, scratch, TURNS))
        forms = {
            form: stack.enter_context(
                Contender(args.threads, baseline_turns, args.checkout, args.data, recipe, form == "compiled")
            )
            for form in args.forms
        }
        own, theirs = 0.0, {form: [] for form in forms}
        for _ in range(TURNS):
            own += ours.step()[0]
            for form, contender in forms.items():
                contender.step()  # the others' turns have emptied the processor's caches
                theirs[form].append(contender.step()[0])
        seconds = {form: statistics.mean(steps) * recipe.steps for form, steps in theirs.items()}
        return seconds, own, *ours.step()[1]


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

    losses = {}
    for rate in args.rates:
        recipe = Recipe(rate=rate, **{field.name: getattr(args, field.name) for field in shared})
        losses[recipe] = baseline_loss(args, recipe)
        print(f"nanochat at the rate {rate}: loss {losses[recipe]:.4f}", flush=True)
    best = min(losses, key=losses.__getitem__)
    theirs, seconds, loss, steps = race(args, best)
    for form, taken in theirs.items():
        print(f"nanochat, {form}: {best.steps} steps in {taken:.1f} s, to a loss of {losses[best]:.4f}")
    print(f"subword: {steps} steps in {seconds:.1f} s, to a loss of {loss:.4f}")
    lead = min(theirs.values()) / seconds
    print(f"{lead:.2f} times sooner" if loss <= losses[best] else "not reached; raise train.steps")


if __name__ == "__main__":
    main()
