"""An emulator of Google Cloud Storage on loopback."""

import contextlib
import socket
import subprocess
import sys

from tests.support import free_port, wait_for


@contextlib.contextmanager
def emulator(folder):
    """Yields the URL of a server that holds a bucket named `bucket`."""
    port = free_port()
    options = f"start --host=127.0.0.1 --port={port} --in-memory --default-bucket=bucket"
    command = [sys.executable, "-m", "gcp_storage_emulator", *options.split()]

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(listens, seconds=60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
