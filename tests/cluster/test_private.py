"""The cluster that raytrainer starts for itself, from a real terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import subprocess
import termios
from pathlib import Path

import psutil
import pytest

import raytrainer
from tests.cluster.support import alive, config_file, descendants
from tests.support import COMMAND, json_lines, series, wait_for


@contextlib.contextmanager
def in_a_terminal(words):
    """Yields the process, the terminal's keyboard, and a function that returns all it has shown."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (40, 120))

    def as_a_shell_does():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # tests that run in the background inherit SIG_IGN

    process = subprocess.Popen(
        [*COMMAND, *words],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=as_a_shell_does,
    )
    shown = bytearray()

    def screen():
        while select.select([master], [], [], 0)[0]:
            shown.extend(os.read(master, 2**16))
        return shown.decode(errors="replace")

    try:
        yield process, master, screen
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)


@pytest.mark.ray
def test_it_keeps_to_loopback_saves_on_ctrl_c_and_leaves_nothing_behind(tiny):
    keys = {"train.steps": 10**6, "model.dropout": 0.1}
    config = tiny(keys | {"run.workers": 1})
    with in_a_terminal(["train", config_file(config)]) as (process, keyboard, screen):
        wait_for(
            lambda: re.search(r"%\|.*loss .* tokens/s, MFU .* left", screen()) or process.poll() is not None
        )
        assert process.poll() is None, screen()
        family = descendants(process.pid)
        sockets = [
            s
            for member in (psutil.Process(process.pid), *family)
            if alive(member)
            for s in member.net_connections()
        ]
        assert not descendants(process.pid, named="dashboard/dashboard.py")  # which would ask the clouds
        (raylet,) = descendants(process.pid, named="--raylet_socket_name")
        ray_home, worker_home = (
            Path(os.environ["RAYTRAINER_CACHE"], "ray-home"),
            descendants(process.pid, named="ray::RayTrainWorker")[0].environ().get("HOME"),
        )
        assert raylet.environ()["HOME"] == str(ray_home)
        os.write(keyboard, b"\x03")
        wait_for(lambda: screen() and process.poll() is not None)
        shown = screen()

    assert (ray_home / "ray_bootstrap_config.yaml").exists()  # where Ray looks before it would ask a cloud
    assert worker_home != str(ray_home)
    assert len(sockets) > 10
    assert {end.ip for s in sockets for end in (s.laddr, s.raddr) if end} <= {
        "127.0.0.1",
        "::1",
        "::ffff:127.0.0.1",
    }
    wait_for(lambda: not any(map(alive, family)), seconds=10)

    status = raytrainer.status(config.run.dir)
    assert (process.returncode, status.state, status.reason) == (130, "stopped", "SIGINT")
    assert status.saved_step == json_lines(config.run.dir)[-1]["step"]
    assert f"raytrainer resume {config.run.dir}" in shown
    assert not re.search(r"INFO|WARNING|Traceback|pid=", shown), shown

    limited = raytrainer.train(tiny(keys | {"train.max_minutes": 0.01}, "alone"))
    steps = min(status.step, limited.step)
    assert series(config.run.dir)[:steps] == series(limited.dir)[:steps]


@pytest.mark.ray
def test_from_its_first_moment_a_command_says_what_it_waits_for_and_heeds_ctrl_c(tiny, capsys):
    config = tiny({"run.workers": 1})
    with in_a_terminal(["train", config_file(config)]) as (process, keyboard, screen):
        wait_for(lambda: "waiting for PyTorch to load" in screen())
        assert raytrainer.main(["status", config.run.dir]) == 0
        assert "running (waiting for " in capsys.readouterr().out
        family = descendants(process.pid)
        assert family  # Ray is starting meanwhile
        os.write(keyboard, b"\x03")
        wait_for(lambda: screen() and process.poll() is not None)
        assert "stopped while waiting for " in screen(), screen()
        assert "Traceback" not in screen(), screen()
    assert process.returncode == 130
    wait_for(lambda: not any(map(alive, family)), seconds=10)
    assert not Path(config.run.dir).exists()


@pytest.mark.slow
def test_a_second_ctrl_c_quits_at_once_and_the_last_checkpoint_is_whole(tiny):
    config = tiny({"train.batch_size": 200_000, "train.micro_batch_size": 8})  # a step of many seconds
    with in_a_terminal(["train", config_file(config)]) as (process, keyboard, screen):
        wait_for(lambda: "validation loss" in screen() and raytrainer.status(config.run.dir).saved_step == 0)
        os.write(keyboard, b"\x03")
        wait_for(lambda: "Ctrl-C again" in screen())
        os.write(keyboard, b"\x03")
        wait_for(lambda: screen() and process.poll() is not None)
        assert "Traceback" not in screen()
    status = raytrainer.status(config.run.dir)
    assert (process.returncode, status.state, status.step) == (130, "stopped", 0)
    assert raytrainer.evaluate(config.run.dir)["step"] == 0
