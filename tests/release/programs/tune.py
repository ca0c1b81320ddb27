"""Runs a sweep like `raytrainer tune`, with the same flags. Copy it to keep a sweep in a file.

    python experiments/tune.py shakespeare --data.path input.txt
    ray job submit --working-dir . -- python experiments/tune.py --tune.trials 40

To act on the result, call the function behind the command instead:

    result = raytrainer.tune(raytrainer.load_config("shakespeare", {"data.path": "input.txt"}))
    raytrainer.train(result.best_config.with_values({"train.steps": 5000}))
"""

import sys

import raytrainer

FLAGS: list[str] = []
"""This sweep's own settings, such as ["--tune.minutes", "30"]. The command line overrides them."""

if __name__ == "__main__":
    sys.exit(raytrainer.main(["tune", *FLAGS, *sys.argv[1:]]))
