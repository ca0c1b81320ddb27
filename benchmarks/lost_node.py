"""A job on two Ray nodes, with its data and run in S3, loses a node, regains one, and then loses its head.

    python benchmarks/lost_node.py TEXT_FILE

Needs SeaweedFS (`weed`). Everything listens on loopback. The unbroken run is the same config in one process.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import raytrainer

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.cluster.nodes import Cluster  # noqa: E402
from tests.storage.s3_server import seaweed, settings  # noqa: E402
from tests.support import flags, json_lines  # noqa: E402

RUN = "s3://bucket/runs/broken"


def until(condition: Callable[[], Any], seconds: float = 600) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting, after {json_lines(RUN, 'events.jsonl')}")
        time.sleep(2)
    return result


def training(workers: int, since: float, steps: int) -> dict[str, Any]:
    """Waits until that many workers have made `steps` steps, and returns the event of their start."""

    def starts() -> list[dict[str, Any]]:
        events = (event for event in json_lines(RUN, "events.jsonl") if event["time"] > since)
        return [event for event in events if f"on {workers} x cpu" in event["text"]]

    start = until(starts)[0]
    until(lambda: start["step"] + steps <= last_step())
    return start


def last_step() -> int:
    return max((line["step"] for line in json_lines(RUN)), default=0)


def submit(cluster: Cluster, keys: dict[str, Any]) -> None:
    shutil.copytree(ROOT / "experiments", cluster.checkout / "experiments")
    cluster.job("submit", "--no-wait", "--", "python", "experiments/train.py", "quickstart", *flags(keys))


def report(what: str, since: float, reached: int, start: dict[str, Any]) -> None:
    print(f"{what}: {start['time'] - since:.0f} s without training, {reached - start['step']} steps repeated")


def break_a_run(scratch: Path, keys: dict[str, Any], segment: int) -> None:
    with Cluster(scratch / "first", cpus=1) as cluster:
        node = cluster.add_node()
        submit(cluster, keys)
        training(2, 0, segment)
        cluster.kill(node)
        killed = time.time()
        time.sleep(6)  # until the last metrics are in the store, if the leader lives
        reached = last_step()
        report("a node is killed", killed, reached, training(1, killed, 1))

        added = time.time()
        cluster.add_node()
        start = training(2, added, segment)
        (ordered,) = (event for event in json_lines(RUN, "events.jsonl") if event["kind"] == "regroup")
        print(f"a node returns: {start['time'] - ordered['time']:.0f} s without training")
    killed, reached = time.time(), last_step()
    with Cluster(scratch / "second", cpus=1) as cluster:
        submit(cluster, keys)
        report("the head is killed, and a new one started", killed, reached, training(1, killed, 1))
        until(lambda: raytrainer.status(RUN).state != "running")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, seaweed(Path(name)) as port:
        os.environ.update(settings(port))
        raytrainer.prepare(args.text, "s3://bucket/data", tokenizer="char", workers=0)
        keys = {"data.path": "s3://bucket/data", "train.steps": args.steps, "checkpoint.every": 100}
        keys |= {"train.batch_size": 7, "run.threads": 1, "sample.count": 0}  # two workers get 3 and 4
        elastic = {"run.dir": RUN, "run.workers": "1,2", "run.max_restarts": 0}
        break_a_run(Path(name), keys | elastic, segment=150)
        for event in json_lines(RUN, "events.jsonl"):
            print(
                f"  {time.strftime('%X', time.localtime(event['time']))} {event['step']} {event['text'][:90]}"
            )
        alone = {"run.dir": f"{name}/unbroken", "run.workers": 0}
        whole = raytrainer.train(raytrainer.load_config("quickstart", keys | alone))
        ours, theirs = (json_lines(run)[-1] for run in (RUN, whole.dir))
        same_steps = [line["step"] for line in json_lines(RUN)] == [
            line["step"] for line in json_lines(whole.dir)
        ]
    print(f"{'each' if same_steps else 'NOT each'} step is logged once")
    broken, unbroken = ours["val/loss"], theirs["val/loss"]
    print(f"validation loss {broken:.4f} at step {ours['step']}")
    print(f"unbroken {unbroken:.4f} at step {theirs['step']}: {broken / unbroken - 1:+.2%}")


if __name__ == "__main__":
    main()
