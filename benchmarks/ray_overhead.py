"""What Ray costs: the time to the first step, the steady speed of one worker, and the gain from two.

    python benchmarks/ray_overhead.py [start] [steady] [two]

Each table alternates its contenders, so that a drift of the machine meets them alike. For the steady speeds
both are whole commands, and the one whose turn it is not is frozen with all its processes. A round
counts only if other programs left the cores alone. The median of all rounds is shown as well.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from commands import metrics, train_command

# With the cluster that raytrainer itself starts, which is quicker than a plain ray.init().
BARE_TRAINER = """
import signal, sys
import ray.train.torch
from raytrainer.cluster.connect import connect

def nothing(path=sys.argv[1] + "/metrics.jsonl"):
    open(path, "w").write('{"step": 1, "first": true}')

with connect():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends by itself, and takes its cluster along
    run = ray.train.RunConfig(storage_path=sys.argv[1])
    ray.train.torch.TorchTrainer(lambda: nothing(), run_config=run).fit()
"""
TURN_S = 1.5
QUIET_CORES = 0.1
"""What other programs, and this one, may use during a turn that counts."""
SECOND_LONG_STEP = {"model.layers": 4, "model.width": 256, "model.heads": 4, "model.context": 128}
ONE_THREAD = SECOND_LONG_STEP | {"run.threads": 1, "train.batch_size": 32, "log.every": 1}


def until_first_step(command: Callable[[str], list[str]]) -> float:
    """From an empty cache, so that preparing the data counts."""
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as cache:
        file, began = Path(run) / "metrics.jsonl", time.perf_counter()
        environment = os.environ | {"RAYTRAINER_CACHE": cache}
        with subprocess.Popen(
            command(run), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            while not (file.exists() and '"step": 1,' in file.read_text()):
                if process.poll():
                    sys.exit(f"{command(run)} failed")
                time.sleep(0.05)
            seconds = time.perf_counter() - began
            process.terminate()
            return seconds


class Turn(NamedTuple):
    steps_a_second: float
    cores: Mapping[str, float]
    """What the contender's processes used, by their name."""
    other_cores: float


class Contender(contextlib.ExitStack):
    """Training commands that run side by side, and only during their turn."""

    def __init__(self, *runs: Mapping[str, Any]) -> None:
        super().__init__()
        endless = {"train.steps": 10**6, "eval.every": 10**6, "eval.windows": 8, "sample.count": 0}
        self._folders = [Path(self.enter_context(tempfile.TemporaryDirectory())) for _ in runs]
        commands = (
            train_command("quickstart", {**endless, **keys, "run.dir": folder})
            for keys, folder in zip(runs, self._folders, strict=True)
        )
        self._processes = [psutil.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
        self.callback(self._signal, psutil.Process.kill)

    def warm_up(self, steps: int) -> None:
        while any(not (folder / "metrics.jsonl").exists() for folder in self._folders) or any(
            [{"step": 0}, *metrics(folder)][-1]["step"] < steps for folder in self._folders
        ):
            if any(process.poll() for process in self._processes):
                sys.exit("a command failed")
            time.sleep(0.5)
        self._freeze()

    def turn(self) -> Turn:
        """Run from one line of the first command's metrics to a later one."""
        self._signal(psutil.Process.resume)
        first, began = self._next_line()
        before, idle = self._cpu_seconds(), psutil.cpu_times().idle
        time.sleep(TURN_S)
        last, ended = self._next_line()
        used, idle = self._cpu_seconds() - before, psutil.cpu_times().idle - idle
        self._freeze()
        seconds = ended - began
        cores = Counter[str]()
        for process, cpu in used.items():  # by process, since Ray renames one with each call that it runs
            with contextlib.suppress(psutil.Error):
                cores[process.name()] += cpu / seconds
        return Turn(
            (last - first) / seconds, cores, psutil.cpu_count() - idle / seconds - sum(cores.values())
        )

    def _freeze(self) -> None:
        commands = self._processes[: len(self._folders)]
        self._processes = commands + [child for command in commands for child in command.children(True)]
        self._signal(psutil.Process.suspend)

    def _cpu_seconds(self) -> Counter[psutil.Process]:
        used = Counter[psutil.Process]()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                used[process] = sum(process.cpu_times()[:2])
        return used

    def _next_line(self) -> tuple[int, float]:
        file = self._folders[0] / "metrics.jsonl"
        size = file.stat().st_size
        while file.stat().st_size == size:
            time.sleep(0.005)
        now = time.perf_counter()
        return metrics(self._folders[0])[-1]["step"], now

    def _signal(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


def in_turns(
    contenders: Sequence[Sequence[Mapping[str, Any]]], warm_steps: int, wanted: int, patience_s: float
) -> list[list[Turn]]:
    """Rounds of a turn for each contender, until `wanted` of them were quiet."""
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(Contender(*runs)) for runs in contenders]
        for contender in running:
            contender.warm_up(warm_steps)
        rounds: list[list[Turn]] = []
        deadline = time.monotonic() + patience_s
        while sum(map(is_quiet, rounds)) < wanted and time.monotonic() < deadline:
            rounds.append([contender.turn() for contender in running])
        return rounds


def is_quiet(turns: Sequence[Turn]) -> bool:
    return all(turn.other_cores < QUIET_CORES for turn in turns)


def compare(what: str, rounds: list[list[Turn]], index: int, form: str, factor: int = 1) -> None:
    """Show one contender's speed over the first one's, and the cores that its processes used."""
    quiet = list(filter(is_quiet, rounds))
    for kind, chosen in (("quiet", quiet), ("in all", rounds)):
        if chosen:
            ratios = [factor * turns[index].steps_a_second / turns[0].steps_a_second for turns in chosen]
            show(f"{what}, {len(chosen)} rounds {kind}", ratios, form)
    turns = [turns[index] for turns in quiet or rounds]
    used = sum((Counter(turn.cores) for turn in turns), Counter())
    used["other programs"] = sum(turn.other_cores for turn in turns)
    print("  cores:", ", ".join(f"{name} {cores / len(turns):.3f}" for name, cores in used.most_common()))


def show(what: str, values: list[float], form: str) -> None:
    print(f"{what}: {statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})")


def start(args: argparse.Namespace) -> None:
    keys = {"log.every": 1}
    pairs = [
        (
            until_first_step(lambda run: train_command("quickstart", keys | {"run.dir": run})),
            until_first_step(lambda run: [sys.executable, "-c", BARE_TRAINER, run]),
        )
        for _ in range(args.repeats)
    ]
    show("seconds to the first step", [ours for ours, _ in pairs], ".1f")
    show("seconds to a bare TorchTrainer's first line", [bare for _, bare in pairs], ".1f")
    show("ratio", [ours / bare for ours, bare in pairs], ".2f")


def steady(args: argparse.Namespace) -> None:
    """On all cores, each of Ray's wake-ups stalls the step. One thread leaves Ray a core of its own."""
    for cores, keys in (("all cores", {}), ("one thread", {"run.threads": 1})):
        contenders = [[keys | {"log.every": 2, "run.workers": workers}] for workers in (0, 1)]
        # After 128 steps the batches come through Ray Data.
        rounds = in_turns(contenders, 140, 3 * args.repeats, args.patience)
        compare(f"one worker's share of one process's tokens/s, on {cores}", rounds, 1, ".1%")


def two(args: argparse.Namespace) -> None:
    """Two unrelated processes show what the second core is worth, without Ray or an exchange of gradients."""
    one, both, alone = (ONE_THREAD | {"run.workers": workers} for workers in (1, 2, 0))
    rounds = in_turns([[one], [both], [alone, alone]], 8, 2 * args.repeats, args.patience)
    compare("two one-thread workers against one", rounds, 1, ".2f")
    compare("two unrelated one-thread processes against one worker", rounds, 2, ".2f", factor=2)


def main() -> None:
    tables = {"start": start, "steady": steady, "two": two}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--patience", type=float, default=120, help="seconds to wait for quiet rounds")
    args = parser.parse_args()
    for name in args.tables:
        tables[name](args)


if __name__ == "__main__":
    main()
