"""A cluster of real Ray nodes on this machine."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support import free_port, wait_for

_DRAIN = "ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot"
# `ray start --address` refuses to run while a node's address is held to loopback.
_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0, "include_log_monitor": False}
# Nodes that start together would choose the same names.
sockets = {f"{kind}_socket_name": f"{sys.argv[2]}-{kind}" for kind in ("raylet", "plasma_store")}
options = RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=2**28, **ports, **sockets)
print("runtime started", Node(options, head=False, spawn_reaper=False).node_id, flush=True)
signal.pause()
"""


class Cluster(contextlib.ExitStack):
    """The head runs in `checkout`, and each other node in a folder of its own."""

    def __init__(self, folder, cpus):
        super().__init__()
        self.folder, self.checkout, self.home = folder, folder / "checkout", folder / "home"
        self.checkout.mkdir(parents=True)
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text(
            "provider:\n  type: local\n"
        )  # so Ray asks no cloud
        port, dashboard = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("RAYTRAINER_CACHE", "RAYTRAINER_PRIVATE_RAY")
        }
        self.environment = inherited | {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": self.enter_context(tempfile.TemporaryDirectory()),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        }
        options = f"--head --port {port} --dashboard-port {dashboard} --num-cpus {cpus}"
        self._start(
            f"ray start --block --disable-usage-stats {options}".split(), self.checkout, self.environment
        )

    def add_nodes(self, count):
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda _: self.add_node(), range(count)))

    def add_node(self):
        """It knows no storage setting, so it has only those that a job brings along."""
        (folder := self.folder / uuid.uuid4().hex).mkdir()
        environment = {k: v for k, v in self.environment.items() if not k.startswith("AWS_")}
        environment |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_EC2_METADATA_DISABLED": "true"}
        sockets = f"{environment['RAY_TMPDIR']}/{folder.name}"
        return self._start([sys.executable, "-c", _NODE, self.address, sockets], folder, environment)

    def drain(self, node):
        node_id = re.search(r"runtime started (\w+)", node.log.read_text())[1]
        self.run(*_DRAIN.split(), "--address", self.address, "--node-id", node_id)

    def runs_rank(self, node, rank):
        (run,) = self.dashboard("/api/train/v2/runs/v1")["train_runs"]
        (pid,) = (worker["pid"] for worker in run["attempts"][-1]["workers"] if worker["world_rank"] == rank)
        return node.pid in [parent.pid for parent in psutil.Process(pid).parents()]

    def kill(self, node):
        """Without warning, and all its processes at once."""
        with contextlib.suppress(psutil.Error):
            for member in (node, *psutil.Process(node.pid).children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    member.kill()
        node.wait()

    def dashboard(self, route):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        url = self.environment["RAY_API_SERVER_ADDRESS"] + route
        return httpx.get(url, headers=headers, timeout=60, trust_env=False).raise_for_status().json()

    def job(self, *words):
        return self.run("ray", "job", *words)

    def run(self, *words, status=0):
        done = subprocess.run(words, cwd=self.checkout, env=self.environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr + done.stdout

    def _start(self, command, folder, environment):
        log = self.folder / f"{folder.name}.log"
        with log.open("w") as file:
            node = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        node.log = log
        self.callback(self.kill, node)
        wait_for(lambda: "runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node
