"""How `raytrainer prepare` scales with the text, and how near it comes to the `tokenizers` library.

    python benchmarks/prepare_text.py scaling [--megabytes 100 1000] [--format txt|jsonl] [--workers N]
    python benchmarks/prepare_text.py speed [--megabytes 100] [--workers 0 2]

The text is one file, of numbered excerpts of Python's standard library. Each figure is of a whole command,
from the start of Python on. CPU time is that of all its processes, and suffers less from a busy machine.
`speed` freezes the command every few seconds to time the library on a sample of the same text, so that a
drift of the machine meets both alike. It then repeats the command on the unchanged file.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from raytrainer.data.files import standard_library
from raytrainer.tokenizers.subword import SubwordTokenizer

_POLL_S, _TURN_S = 0.5, 12
_EXCERPT, _BATCH = 4000, 1000
_RAYTRAINER = [sys.executable, "-m", "raytrainer"]


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: dict[str, float]
    """By the title of the process."""

    def largest(self, title: str = "") -> float:
        return max(peak for name, peak in self.peak_mb.items() if title in name)


def excerpts(megabytes: int) -> Iterator[str]:
    source = "".join(file.path.read_text("utf-8", "replace") for file in standard_library())
    draw = random.Random(0)
    for number in range(megabytes * 10**6 // _EXCERPT):
        start = draw.randrange(len(source) - _EXCERPT)
        yield f"# {number}\n{source[start : start + _EXCERPT]}"[: _EXCERPT - 1] + "\n"


def write_text(folder: Path, megabytes: int, form: str) -> Path:
    path = folder / f"{megabytes}.{form}"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(t if form == "txt" else json.dumps({"text": t}) + "\n" for t in excerpts(megabytes))
    return path


def measure(*words: object, between: Callable[[], None] | None = None) -> Cost:
    """The command is frozen for each call of `between`, which does not count."""
    cpu_s: dict[int, float] = {}
    peak_mb: dict[str, float] = {}
    started = resumed = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        command = psutil.Popen([*_RAYTRAINER, *map(str, words)], stdout=output, stderr=subprocess.STDOUT)
        while command.poll() is None:
            for process in (command, *command.children(recursive=True)):
                with contextlib.suppress(psutil.Error):  # a process may end while it is looked at
                    cpu_s[process.pid] = sum(process.cpu_times()[:2])
                    title = " ".join(process.cmdline()[:1])
                    peak_mb[title] = max(peak_mb.get(title, 0), _peak_bytes(process) / 1e6)
            time.sleep(_POLL_S)
            if between and (now := time.perf_counter()) > resumed + _TURN_S:
                with _frozen(command):
                    between()
                resumed = time.perf_counter()
                started += resumed - now
        if command.returncode:
            output.seek(0)
            sys.exit(output.read())
    return Cost(time.perf_counter() - started, sum(cpu_s.values()), peak_mb)


@contextlib.contextmanager
def _frozen(command: psutil.Process) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for process in (command, *command.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.suspend()
                stack.callback(_resume, process)
        yield


def _resume(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.resume()


def _peak_bytes(process: psutil.Process) -> int:
    """Linux keeps the peak, which polling could miss."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return process.memory_info().rss


def scaling(args: argparse.Namespace, folder: Path) -> None:
    rows = []
    for megabytes in args.megabytes or (100, 1000):
        raw, out = write_text(folder, megabytes, args.format), folder / "data"
        workers = ["--run.workers", args.workers[0]] if args.workers else []
        prepared = measure("prepare", raw, "--out", out, "--tokenizer", args.tokenizer or "byte", *workers)
        row = {
            "seconds": prepared.wall_s,
            "CPU seconds": prepared.cpu_s,
            "largest process, MB": prepared.largest(),
        }
        if args.steps:
            keys = {"data.path": out, "run.dir": folder / f"run-{megabytes}", "train.steps": args.steps}
            trained = measure(
                "train", "--run.workers=1", *(f"--{key}={value}" for key, value in keys.items())
            )
            row["training worker, MB"] = trained.largest("RayTrainWorker")
        rows.append(row)
        raw.unlink()
        shutil.rmtree(out)
    for name in rows[0]:
        figures = "".join(f"{row[name]:9.1f}" for row in rows)
        print(f"{name:<22}{figures}   x{rows[-1][name] / rows[0][name]:.2f}")


class Library:
    """Its fastest call, on all cores, on texts that are in memory already. The ids are not even fetched."""

    def __init__(self, name: str, texts: Iterable[str]) -> None:
        self._backend, self._texts = SubwordTokenizer.fetch(name).backend, itertools.cycle(list(texts))
        self.megabytes = self.wall_s = self.cpu_s = 0.0
        self._encode()  # starts its threads

    def turn(self) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        self._encode()
        self.wall_s += time.perf_counter() - wall
        self.cpu_s += time.process_time() - cpu
        self.megabytes += _BATCH * _EXCERPT / 1e6

    def _encode(self) -> None:
        self._backend.encode_batch_fast(list(itertools.islice(self._texts, _BATCH)), add_special_tokens=False)


def speed(args: argparse.Namespace, folder: Path) -> None:
    (megabytes,), name = args.megabytes or (100,), args.tokenizer or "openai-community/gpt2"
    raw, out = write_text(folder, megabytes, args.format), folder / "data"
    for workers in args.workers or (0, psutil.cpu_count()):
        library = Library(name, excerpts(min(megabytes, 100)))
        library.turn()
        command = ("prepare", raw, "--out", out, "--tokenizer", name, "--run.workers", workers)
        ours = measure(*command, between=library.turn)
        print(f"tokenizers on {library.megabytes:g} MB: {library.wall_s:.1f} s, {library.cpu_s:.1f} CPU s")
        print(f"--run.workers {workers} on {megabytes} MB: {ours.wall_s:.1f} s, {ours.cpu_s:.1f} CPU s")
        size = megabytes / library.megabytes
        by_wall, by_cpu = size * library.wall_s / ours.wall_s, size * library.cpu_s / ours.cpu_s
        print(f"  of the library's speed: {by_wall:.0%} ({by_cpu:.0%} by CPU time)")
        print(f"  largest process: {ours.largest():.0f} MB", flush=True)
        print(f"  the same command again: {measure(*command).wall_s:.1f} s", flush=True)
        shutil.rmtree(out)
        shutil.rmtree(folder / "cache")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["scaling", "speed"])
    parser.add_argument("--megabytes", type=int, nargs="+")
    parser.add_argument("--format", choices=["txt", "jsonl"], default="jsonl")
    parser.add_argument("--tokenizer", help="by default byte for scaling, and GPT-2's for speed")
    parser.add_argument("--workers", type=int, nargs="+", help="as --run.workers")
    parser.add_argument("--steps", type=int, default=20, help="of the training whose worker is watched")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RAYTRAINER_CACHE"] = f"{folder}/cache"
        (scaling if args.what == "scaling" else speed)(args, Path(folder))


if __name__ == "__main__":
    main()
