"""A real S3 server on loopback, SeaweedFS, behind a relay that a test can cut."""

import contextlib
import json
import re
import socket
import subprocess
import threading
import time

import pyarrow.fs

KEY, SECOND_KEY, SECRET, BUCKET = "test-key", "second-key", "test-secret", "bucket"
_PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]
_PORTS += [f"{name}.grpc" for name in _PORTS]


def settings(port):
    """With all of these, a client asks nobody else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextlib.contextmanager
def seaweed(folder):
    """Yields the port of a server that holds BUCKET."""
    with contextlib.ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in _PORTS
        }
    keys = [{"accessKey": key, "secretKey": SECRET} for key in (KEY, SECOND_KEY)]
    user = {"name": "test", "credentials": keys, "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "users.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 512,
        "volume.max": 100,
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            _make_bucket(ports["s3.port"])
            yield ports["s3.port"]
        finally:
            server.kill()


def _make_bucket(port):
    files = pyarrow.fs.S3FileSystem(
        endpoint_override=f"http://127.0.0.1:{port}",
        region="us-east-1",
        access_key=KEY,
        secret_key=SECRET,
        allow_bucket_creation=True,
    )
    deadline = time.monotonic() + 120
    while True:
        try:
            files.create_dir(BUCKET)
            with files.open_output_stream(f"{BUCKET}/ready") as file:
                file.write(b"x" * 4096)
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _error(status, code, has_body):
    body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>" * has_body
    return f"HTTP/1.1 {status} No\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


class Relay:
    """Passes connections on to a port. While `is_cut`, it drops them, in the middle of a request too."""

    def __init__(self, target):
        self._target, self._listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.is_cut, self.dropped = False, 0
        self.answered = []
        """The size of each piece that the server has sent, headers and all."""
        self.cut_on = None
        """Bytes that start an outage when a client sends them."""
        self.refusal = None
        """A function of a request's first bytes. It may give a status and a code to answer in S3's place."""
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in ((client, server), (server, client)):
                    sizes = self.answered if ends[0] is server else []
                    threading.Thread(target=self._pump, args=(*ends, sizes), daemon=True).start()

    def _pump(self, source, sink, sizes):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if self.cut_on and self.cut_on in data:
                    self.cut_on, self.is_cut = None, True
                if self.is_cut:
                    self.dropped += 1
                    break
                is_request = re.match(rb"(GET|HEAD|PUT|POST|DELETE) /", data)
                if is_request and self.refusal and (refused := self.refusal(data)):
                    source.sendall(_error(*refused, has_body=is_request[1] != b"HEAD"))
                    while source.recv(2**16):  # the rest of the request
                        pass
                    break
                sizes.append(len(data))
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
