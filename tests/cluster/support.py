import contextlib
import subprocess
from pathlib import Path

import psutil

from tests.support import COMMAND, json_lines, wait_for


def config_file(config):
    path = Path(f"{config.run.dir}.yaml")
    path.write_text(config.to_yaml())
    return str(path)


@contextlib.contextmanager
def running(words, environment, **options):
    """A command that is dead when the block ends, with both its outputs in `stdout`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*COMMAND, *words], env=environment, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_step(run, step, process=None):
    def reached():
        assert process is None or process.poll() is None, process.stdout and process.stdout.read()
        return any(line["step"] >= step for line in json_lines(run)[-1:])

    wait_for(reached)


def descendants(pid=None, named=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and named in " ".join(process.cmdline()):
                found.append(process)
    return found


def alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def train_workers(run):
    """The leader, which holds the run's writer lock, and then the other workers of this test's cluster."""

    def is_main(process):
        return any(file.path == f"{run}/.writer.lock" for file in process.open_files())

    return sorted(descendants(named="ray::RayTrainWorker"), key=is_main, reverse=True)
