"""How much sooner the `shakespeare` preset reaches the held-out loss of nanoGPT's CPU recipe."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from commands import metrics, timed, train_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="the same for every contender")
    args = parser.parse_args()

    script = Path(__file__).with_name("nanogpt_baseline.py")
    whole, printed = timed([sys.executable, str(script), str(args.text), f"--threads={args.threads}"])
    baseline = json.loads(printed)
    print(f"| {args.threads} threads | held-out loss | training, s | sooner | whole command, s |")
    print("|---|---|---|---|---|")
    print(f"| nanoGPT's recipe | {baseline['loss']:.3f} | {baseline['seconds']:.1f} | | {whole:.1f} |")

    for label, workers in (("one process", 0), ("on Ray", 1)):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["RAYTRAINER_CACHE"] = scratch  # so the command's time includes preparing the data
            run = Path(scratch, "run")
            keys = {
                "data.path": args.text,
                "run.dir": run,
                "run.workers": workers,
                "run.threads": args.threads,
            }
            whole, _ = timed(train_command("shakespeare", keys))
            lines = metrics(run)
        reached = next((line for line in lines if line.get("val/loss", 99) <= baseline["loss"]), None)
        line = reached or lines[-1]
        loss, seconds = line["val/loss"], line["time/train_s"]
        sooner = f"{baseline['seconds'] / seconds:.1f}x" if reached else "never"
        print(f"| `shakespeare`, {label} | {loss:.3f} | {seconds:.1f} | {sooner} | {whole:.1f} |")


if __name__ == "__main__":
    main()
