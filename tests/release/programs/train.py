"""Trains like `raytrainer train`, with the same flags. Copy it to keep an experiment in a file.

    python experiments/train.py shakespeare --data.path input.txt
    ray job submit --working-dir . -- python experiments/train.py --run.workers 2

To act on the result, call the function behind the command instead:

    status = raytrainer.train(raytrainer.load_config("shakespeare", {"data.path": "input.txt"}))
    print(raytrainer.load(status.dir).generate("ROMEO:"))
"""

import sys

import raytrainer

FLAGS: list[str] = []
"""This experiment's own settings, such as ["--optim.lr", "0.01"]. The command line overrides them."""

if __name__ == "__main__":
    sys.exit(raytrainer.main(["train", *FLAGS, *sys.argv[1:]]))
