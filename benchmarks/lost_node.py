"""What the death of a node costs a run, a sweep and a server, on Ray nodes on this machine.

    python benchmarks/lost_node.py TEXT_FILE [run] [head] [sweep] [serve]

Of three nodes, `run` kills rank 0's and then rank 1's. `head` kills the head, after a node has come.
Data and runs are in S3, so it needs SeaweedFS (`weed`). Everything listens on loopback.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

import raytrainer
from raytrainer.storage import Folder

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.cluster.nodes import Cluster  # noqa: E402
from tests.storage.s3_server import seaweed, settings  # noqa: E402
from tests.support import COMMAND, events, flags, free_port, json_lines  # noqa: E402

KEYS = {"data.path": "s3://bucket/data", "run.threads": 1, "sample.count": 0, "run.max_restarts": 0}
KEYS |= {"train.batch_size": 7, "checkpoint.every": 50, "eval.windows": 32}  # two workers get 3 and 4
KEYS |= {"model.layers": 2, "model.width": 64, "model.context": 64, "log.every": 1}


def until(condition: Callable[[], Any], seconds: float = 300) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit("gave up waiting")
        time.sleep(0.5)
    return result


@contextlib.contextmanager
def command(cluster: Cluster, *words: str) -> Iterator[subprocess.Popen[bytes]]:
    environment = cluster.environment | {"RAY_ADDRESS": cluster.address, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*COMMAND, *words], env=environment, stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.kill()


def last_step(run: str) -> int:
    return max((line["step"] for line in json_lines(run)), default=0)


def resumed(what: str, run: str, since: float) -> None:
    """Print the time from `since` to the end of the first step after the next resume."""
    (event, *_) = until(lambda: [event for event in events(run, "resume") if event["time"] > since])
    until(lambda: last_step(run) > event["step"])
    trained_s = {line["step"]: line.get("time/train_s", 0) for line in json_lines(run)}
    step_s = trained_s[event["step"] + 1] - trained_s[event["step"]]
    parts = [(lost["time"], "noticed") for lost in events(run, "lost_node") if lost["time"] > since]
    parts += [(event["time"], "resumed"), (event["time"] + step_s, "first step")]
    times = ", ".join(f"{name} at {moment - since:.1f} s" for moment, name in parts)
    print(f"{what}: {times}; {event['text']}", flush=True)


def lose_workers(scratch: Path) -> None:
    """On a head without CPUs, so that any worker can be lost."""
    run = "s3://bucket/runs/workers"
    keys = KEYS | {"run.dir": run, "run.workers": "1,3", "train.steps": 10**6}
    with Cluster(scratch, cpus=0) as cluster:
        nodes = cluster.add_nodes(3)
        with command(cluster, "train", *flags(keys)):
            for rank in (0, 1):
                until(lambda rank=rank: last_step(run) >= 60 * (rank + 1))
                victim = next(node for node in nodes if cluster.runs_rank(node, rank))
                killed = time.time()
                cluster.kill(victim)
                resumed(f"the node of rank {rank} is killed", run, killed)


def lose_head(scratch: Path) -> None:
    run = "s3://bucket/runs/head"
    keys = KEYS | {"run.dir": run, "run.workers": "1,2", "train.steps": 10**6}
    with Cluster(scratch / "first", cpus=1) as cluster, command(cluster, "train", *flags(keys)):
        until(lambda: events(run, "start"))
        cluster.add_node()
        (ordered,) = until(lambda: events(run, "regroup"))
        resumed("a node comes", run, ordered["time"])
    killed = time.time()
    with Cluster(scratch / "second", cpus=1) as cluster, command(cluster, "train", *flags(keys)):
        resumed("the head is killed, and a new one started", run, killed)


def sweep(scratch: Path) -> None:
    """It begins on a head without CPUs, before any node has come."""
    folder = Folder.at("s3://bucket/runs/sweep")
    keys = KEYS | {"tune.search": "random", "tune.trials": 3, "tune.asha": False, "train.steps": 500}

    def trials() -> list[Mapping[str, Any]]:
        return json.loads(folder.read("sweep.json"))["trials"] if folder.has("sweep.json") else []

    with (
        Cluster(scratch, cpus=0) as cluster,
        command(cluster, "tune", *flags(keys | {"run.dir": folder})) as tune,
    ):
        until(trials)
        victim, _ = cluster.add_nodes(2)
        until(lambda: sum(trial["state"] == "running" and bool(trial["losses"]) for trial in trials()) == 2)
        killed = time.time()
        cluster.kill(victim)
        tune.wait()
    print(f"the sweep ends with status {tune.returncode} and trials {[trial['state'] for trial in trials()]}")
    for run in (str(folder / name) for name in folder.names() if name.startswith("trial-")):
        if events(run, "resume"):
            resumed("a trial's node is killed", run, killed)


def serve(scratch: Path) -> None:
    """One client asks without a pause, while the node of one of two replicas is killed."""
    model = raytrainer.train(KEYS | {"run.dir": scratch / "model", "run.workers": 0, "train.steps": 2}).dir
    client = httpx.Client(base_url=f"http://127.0.0.1:{(port := free_port())}", timeout=60, trust_env=False)

    def answers() -> bool:
        with contextlib.suppress(httpx.HTTPError):
            return client.post("/v1/completions", json={"prompt": "The", "max_tokens": 8}).is_success
        return False

    with Cluster(scratch, cpus=1) as cluster:
        node = cluster.add_node()
        with command(cluster, "serve", model, "--replicas", "2", "--port", str(port)):
            until(lambda: answers() and client.get("/metrics").text.count("running_sequences{") == 2)
            cluster.kill(node)
            killed, results = time.monotonic(), []
            while (asked := time.monotonic()) < killed + 20:
                results.append((answers(), time.monotonic() - asked))
    failed, slowest = sum(not ok for ok, _ in results), max(seconds for _, seconds in results)
    print(f"a replica's node is killed: {failed} of {len(results)} fail; the slowest takes {slowest:.1f} s")


def main() -> None:
    cases: dict[str, Callable[[Path], None]] = {
        "run": lose_workers,
        "head": lose_head,
        "sweep": sweep,
        "serve": serve,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("cases", nargs="*", default=list(cases))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, seaweed(Path(name)) as port:
        os.environ.update(settings(port))
        raytrainer.prepare(args.text, "s3://bucket/data", tokenizer="char", workers=0)
        for case in args.cases:
            cases[case](Path(name, case))


if __name__ == "__main__":
    main()
