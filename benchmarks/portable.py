"""What the portable style costs against the modern one: the quickstart's validation loss and CPU time.

python benchmarks/portable.py DATA [SEEDS]
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import raytrainer
from raytrainer.convert.loading import read_model

VARIANTS: dict[str, dict[str, Any]] = {
    "modern": {"style": "modern"},
    "portable": {"style": "portable"},
    "portable, mlp_ratio 8/3": {"style": "portable", "mlp_ratio": 8 / 3},
    "portable, no qk_norm": {"style": "portable", "qk_norm": False},
}
KEYS = {"run": {"workers": 0, "threads": 1}, "sample.count": 0, "eval": {"every": 600, "windows": 1024}}


def train(data: str, model: dict[str, Any], seed: int) -> tuple[float, float, int]:
    """The validation loss, the CPU seconds and the parameters of one run."""
    with tempfile.TemporaryDirectory() as folder:
        config = raytrainer.load_config("quickstart", KEYS)
        config = config.with_values({"data.path": data, "run.dir": folder, "run.seed": seed, "model": model})
        start = time.process_time()
        loss = raytrainer.train(config).best_loss
        seconds = time.process_time() - start
        assert loss is not None
        return loss, seconds, sum(weight.numel() for weight in read_model(folder).weights.values())


if __name__ == "__main__":
    seeds = range(int(sys.argv[2]) if sys.argv[2:] else 1)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        runs = {
            (name, seed): pool.submit(train, sys.argv[1], model, seed)
            for seed in seeds
            for name, model in VARIANTS.items()
        }
        for name in VARIANTS:
            losses, seconds, sizes = zip(*(runs[name, seed].result() for seed in seeds), strict=True)
            print(
                f"{name}: {sizes[0]:,} parameters, loss {statistics.mean(losses):.3f} "
                f"({min(losses):.3f} to {max(losses):.3f}), {statistics.mean(seconds):.0f} CPU seconds"
            )
