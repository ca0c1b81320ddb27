"""How long the report of a very long run takes to write and to open, beside that of a short one.

    python benchmarks/report.py [--lines 1000000]

The long run is a real short one whose lines of metrics are repeated, with new steps and noise on the loss.
Needs the `dev` extra, and Chromium on PATH.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from commands import metrics, timed, train_command
from playwright.sync_api import Browser, sync_playwright


def lengthen(run: Path, count: int) -> None:
    lines = [line for line in metrics(run) if "val/loss" not in line]
    draw = random.Random(0)
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, count + 1):
            loss = 2 + 20 / (step + 100) ** 0.5 + draw.gauss(0, 0.05)
            new = {"step": step, "train/loss": loss, "data/tokens": step * 768, "time/train_s": step / 10}
            print(json.dumps(lines[step % len(lines)] | new), file=file)


def seconds_to_open(browser: Browser, page_file: Path) -> float:
    with browser.new_context() as context:
        page = context.new_page()
        began = time.perf_counter()
        page.goto(page_file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lines", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        short, long = Path(name) / "short", Path(name) / "long"
        keys = {"run.dir": short, "run.workers": 0, "train.steps": 100, "log.every": 1}
        timed(train_command("shakespeare", keys))
        shutil.copytree(short, long)
        lengthen(long, args.lines)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for run, lines in ((short, 100), (long, args.lines)):
            page = run.with_suffix(".html")
            command = [sys.executable, "-m", "raytrainer", "report", str(run), "--out", str(page)]
            written = min(timed(command)[0] for _ in range(3))
            opened = min(seconds_to_open(browser, page) for _ in range(3))
            sizes = [path.stat().st_size / 1e6 for path in (run / "metrics.jsonl", page)]
            print(
                f"{lines:,} lines ({sizes[0]:.1f} MB): written in {written:.1f} s, "
                f"a page of {sizes[1]:.1f} MB, all charts drawn in {opened:.1f} s"
            )


if __name__ == "__main__":
    main()
