"""How much sooner the Shakespeare presets reach the held-out loss of nanoGPT's CPU recipe.

    python benchmarks/time_to_loss.py TEXT [KEY=VALUE ...] --baselines baselines.json

The recipe runs whole once for each length and seed, for its loss, which --baselines keeps for the next time.
Its time is taken beside ours: a preset's whole run, cut in ten, takes turns with 100 of the recipe's steps,
which all cost the same. KEY=VALUE changes our presets.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

from commands import timed
from turns import Contender, Step, ratio, spread, whole_run

BASELINE_STEPS = {"shakespeare": 2000, "shakespeare-long": 10_000}
TURNS, BASELINE_STEPS_A_TURN = 10, 10


def baseline_turns(text: Path) -> Step:
    import nanogpt_baseline

    model, seen, _ = nanogpt_baseline.start(text, seed=0)
    steps = nanogpt_baseline.train(model, seen, max(BASELINE_STEPS.values()))
    next(steps)  # its slow first step must not be multiplied
    return lambda: list(itertools.islice(steps, BASELINE_STEPS_A_TURN))


def baseline_loss(args: argparse.Namespace, steps: int, seed: int) -> float:
    known = json.loads(args.baselines.read_text()) if args.baselines.exists() else {}
    name = f"{hashlib.sha256(args.text.read_bytes()).hexdigest()[:16]} {steps} steps, seed {seed}"
    if name not in known:
        script = Path(__file__).with_name("nanogpt_baseline.py")
        options = [f"--steps={steps}", f"--seed={seed}", f"--threads={args.threads}"]
        known[name] = json.loads(timed([sys.executable, str(script), str(args.text), *options])[1])["loss"]
        args.baselines.write_text(json.dumps(known, indent=1))
    return known[name]


def race(args: argparse.Namespace, baseline: Contender, preset: str, seed: int) -> tuple[float, float, float]:
    """The recipe's seconds, ours, and our loss."""
    values = {"data.path": args.text, "run.seed": seed, **dict(pair.split("=", 1) for pair in args.keys)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Contender(args.threads, whole_run, preset, values, Path(scratch), TURNS) as ours,
    ):
        theirs, own = zip(*((baseline.step()[0], ours.step()[0]) for _ in range(TURNS)), strict=True)
        a_step = statistics.mean(theirs) / BASELINE_STEPS_A_TURN
        return a_step * BASELINE_STEPS[preset], sum(own), ours.step()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--presets", nargs="+", choices=list(BASELINE_STEPS), default=list(BASELINE_STEPS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--baseline-seeds", type=int, help="fewer for the recipe, which is the costly side")
    parser.add_argument("--threads", type=int, default=1, help="the same for every contender")
    parser.add_argument("--baselines", type=Path, default=Path(tempfile.gettempdir(), "baselines.json"))
    args = parser.parse_args()

    print("| preset | recipe's steps | its loss | our loss | its seconds | ours | times sooner |")
    print("|---|---|---|---|---|---|---|")
    with Contender(args.threads, baseline_turns, args.text) as baseline:
        for preset in args.presets:
            seeds = range(args.baseline_seeds or args.seeds)
            targets = [baseline_loss(args, BASELINE_STEPS[preset], seed) for seed in seeds]
            races = (race(args, baseline, preset, seed) for seed in range(args.seeds))
            theirs, ours, losses = zip(*races, strict=True)
            missed = "" if statistics.median(losses) <= statistics.median(targets) else ", to a higher loss"
            print(
                f"| `{preset}` | {BASELINE_STEPS[preset]:,} | {spread(targets, 3)} | {spread(losses, 3)} "
                f"| {statistics.median(theirs):.0f} | {statistics.median(ours):.1f} "
                f"| {ratio(theirs, ours, 0)}{missed} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
