"""The best learning rate at each `model.size`, from a grid sweep on Python's standard library.

python benchmarks/dial.py --sizes 1 2 4
"""

import argparse
import math
import tempfile

import numpy as np

import raytrainer

RATES = [0.01, 0.02, 0.04, 0.08, 0.16]


def losses_at(size: int, steps: int, seed: int) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        values = {
            "run": {"dir": scratch, "workers": 0, "seed": seed},
            "model.size": size,
            "train.steps": steps,
            "tune": {"space": {"optim.lr": {"grid": RATES}}, "baseline": False, "checks": 1},
        }
        trials = raytrainer.tune(values).trials
    found = {trial.values["optim.lr"]: trial.losses[-1] for trial in trials if trial.state == "finished"}
    return [found.get(rate, math.inf) for rate in RATES]


def best_rate(losses: list[float]) -> str:
    """The low point of the parabola, over the rate's logarithm, through the best trial and its neighbours."""
    best = int(np.argmin(losses))
    if best in (0, len(RATES) - 1):
        return f"{RATES[best]} or beyond"
    square, slope, _ = np.polyfit(np.log(RATES[best - 1 : best + 2]), losses[best - 1 : best + 2], 2)
    return f"{math.exp(-slope / (2 * square)):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = {size: losses_at(size, args.steps, args.seed) for size in args.sizes}
    print(f"| size | width | {' | '.join(map(str, RATES))} | best rate |\n{'|---' * (len(RATES) + 3)}|")
    for size, losses in rows.items():
        print(
            f"| {size} | {32 * size} | {' | '.join(f'{loss:.3f}' for loss in losses)} | {best_rate(losses)} |"
        )


if __name__ == "__main__":
    main()
