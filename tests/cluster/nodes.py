"""A cluster of real Ray nodes on this machine, started with `ray start` as the manual says."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.support import wait_for

_DRAIN = "ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot"
_NODE_WITH = (
    "import ray; ray.init('auto'); print(*(n['NodeID'] for n in ray.nodes() if {!r} in n['Resources']))"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
        self.head = self._start(options, self.checkout, self.environment)

    def add_node(self):
        """It knows no storage setting, so it has only those that a job brings along."""
        name = uuid.uuid4().hex
        (folder := self.folder / name).mkdir()
        environment = {k: v for k, v in self.environment.items() if not k.startswith("AWS_")}
        environment |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_EC2_METADATA_DISABLED": "true"}
        ports = f"--min-worker-port 0 --max-worker-port 0 --dashboard-agent-listen-port {free_port()}"
        options = f'--address {self.address} --num-cpus 1 --resources {{"{name}":1}} {ports}'
        node = self._start(options, folder, environment)
        node.resource = name
        return node

    def drain(self, node):
        node_id = self.run("python", "-c", _NODE_WITH.format(node.resource)).split()[-1]
        self.run(
            *_DRAIN.split(),
            "--address",
            self.address,
            "--node-id",
            node_id,
            "--deadline-remaining-seconds",
            "600",
        )

    def kill(self, node):
        """Without warning, and all its processes at once."""
        with contextlib.suppress(psutil.Error):
            for member in (node, *psutil.Process(node.pid).children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    member.kill()
        node.wait()

    def job(self, *words):
        return self.run("ray", "job", *words)

    def run(self, *words, status=0):
        done = subprocess.run(words, cwd=self.checkout, env=self.environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr + done.stdout

    def _start(self, options, folder, environment):
        log = self.folder / f"{folder.name}.log"
        command = ["ray", "start", "--block", "--disable-usage-stats", *options.split()]
        with log.open("w") as file:
            node = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        self.callback(self.kill, node)
        wait_for(lambda: "runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node
