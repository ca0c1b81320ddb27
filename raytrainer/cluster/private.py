"""The private Ray cluster, which reaches nothing but loopback and ends with the command.

A helper process starts it, so it comes up while the command still imports torch and reads its data. Nothing
here imports Ray.
"""

import contextlib
import json
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from raytrainer.errors import RunFailed
from raytrainer.storage import local_cache_folder

WORKER_SETTINGS = {
    "RAY_worker_niceness": "0",  # at Ray's 15, any other program on the node comes before the training
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # hides the GPUs from a task or actor that asks for none
}
"""For our tasks and actors on any cluster."""

_PRIVATE = "RAYTRAINER_PRIVATE_RAY"
_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process's life, so every cluster gets this one
# Its standard input closes when the command dies, and Ray's processes end with their parent.
_HELPER = """
import json, os, sys
sys.path.append(sys.argv[1])
from raytrainer.cluster.ray_compat import start_lean_cluster
print("\\naddress", start_lean_cluster(*json.loads(sys.argv[2])), flush=True)
sys.stdin.read()
os._exit(0)
"""
_started_early: list["PrivateCluster"] = []


def is_private() -> bool:
    """Whether this process belongs to a cluster that raytrainer started."""
    return _PRIVATE in os.environ


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def joins_cluster() -> bool:
    """Whether this process uses, or is about to use, a cluster of the user's."""
    if is_connected():
        return not is_private()
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


class PrivateCluster:
    """A cluster on this machine, which starts in the background. `cpus` sets its logical CPUs."""

    def __init__(self, show_logs: bool, cpus: int | None = None) -> None:
        # Ray asks the clouds' metadata addresses where it is, unless its home holds this file.
        home = local_cache_folder() / "ray-home"
        home.require_writable("RAYTRAINER_CACHE")
        home.write("ray_bootstrap_config.yaml", b"provider:\n  type: local\n")
        loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
        self.settings = {
            _PRIVATE: "1",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            # Each of these spares a process that would only idle, and that costs seconds to start.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            # There is no dashboard to show these.
            "RAY_TRAIN_METRICS_ENABLED": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_task_events_report_interval_ms": "0",
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            "PYTHONUSERBASE": site.getuserbase(),
        }
        """The environment of the cluster, and of a process that joins it."""
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        arguments = (str(Path(__file__).parents[2]), json.dumps([cpus, show_logs]))
        with _children_deaf_to(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-c", _HELPER, *arguments],
                env=os.environ | self.settings | WORKER_SETTINGS | {"HOME": str(home)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=None if show_logs else self._errors,
                text=True,
            )

    def address(self) -> str:
        """Wait until the cluster is up."""
        assert self._helper.stdout
        answer = next((line for line in self._helper.stdout if line.startswith("address ")), None)
        if answer is None:
            self._errors.seek(0)
            cause = self._errors.read().strip().rpartition("\n")[2] or "see its output"
            raise RunFailed(f"Ray did not start ({cause}); run.workers 0 trains without it")
        return answer.split()[1]

    def close(self) -> None:
        """Kill the cluster, in any state. Ray itself would wait a second for each of its processes."""
        if self._helper.returncode is not None:
            return
        with self._helper, self._errors:
            self._helper.send_signal(signal.SIGSTOP)  # so that it starts no more
            with contextlib.suppress(psutil.Error):
                for process in psutil.Process(self._helper.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            self._helper.kill()


@contextlib.contextmanager
def starting_early(show_logs: bool) -> Iterator[None]:
    """Start the private cluster now, if one will be needed, for a `connect` inside to find."""
    if _started_early or is_connected() or joins_cluster():
        yield
        return
    with contextlib.closing(PrivateCluster(show_logs)) as cluster:
        _started_early.append(cluster)
        try:
            yield
        finally:
            _started_early.clear()


def take_cluster(show_logs: bool, cpus: int | None) -> PrivateCluster:
    """The cluster that was started early, or else a new one."""
    return _started_early.pop() if _started_early else PrivateCluster(show_logs, cpus)


@contextlib.contextmanager
def _children_deaf_to(*numbers: signal.Signals) -> Iterator[None]:
    """A terminal or a scheduler signals every process at once, and Ray must live until the run is saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
