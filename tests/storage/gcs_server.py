"""An emulator of Google Cloud Storage on loopback, with the faults and the transcoding that it lacks.

It has a process of its own, because Arrow holds the GIL during some requests.
"""

import contextlib
import gzip
import json
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


@dataclass
class Emulator:
    url: str
    folder: Path

    def requests(self):
        """The path and the range of each GET since the last call."""
        lines = (self.folder / "requests").read_text().splitlines()
        (self.folder / "requests").write_text("")
        return [tuple(json.loads(line)) for line in lines]

    def fail(self, pattern, status, times):
        """Answer the next GETs whose path matches with an error."""
        (self.folder / "fault").write_text(json.dumps([pattern, status, times]))

    def upload_compressed(self, uri, content):
        """As `gsutil cp -Z` does."""
        import pyarrow.fs

        files = pyarrow.fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=self.url[7:])
        with files.open_output_stream(uri[5:], None, metadata={"Content-Encoding": "gzip"}) as file:
            file.write(gzip.compress(content))


@contextlib.contextmanager
def emulator(folder):
    """Yields a server that holds a bucket named `bucket`."""
    from tests.support import free_port, wait_for  # slow to import, so not in the server

    port = free_port()
    served = Emulator(f"http://127.0.0.1:{port}", folder)
    served.fail("", 0, times=0)
    (folder / "requests").touch()

    def listens():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([sys.executable, "-c", _START, str(port)], cwd=folder, stderr=log) as server,
    ):
        try:
            wait_for(listens, seconds=60)
            yield served
        finally:
            server.kill()


_START = "import sys, tests.storage.gcs_server as it; it.serve(int(sys.argv[1]))"


def serve(port):
    from gcp_storage_emulator.server import RequestHandler, create_server

    storage = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")._storage

    class Handler(RequestHandler):
        def do_GET(self):
            with Path("requests").open("a") as requests:
                print(json.dumps([self.path, self.headers.get("Range")]), file=requests)
            pattern, status, times = json.loads(Path("fault").read_text())
            if times and re.search(pattern, self.path):
                Path("fault").write_text(json.dumps([pattern, status, times - 1]))
                return self.reply(status, json.dumps({"error": {"code": status, "message": "no"}}).encode())
            if download := re.search(r"/o/([^?]+)\?.*alt=media", self.path):
                name = unquote(download[1])
                if storage.objects.get("bucket", {}).get(name, {}).get("contentEncoding") == "gzip":
                    return self.reply(200, gzip.decompress(storage.get_file("bucket", name)), transcoded=True)
            return super().do_GET()

        def reply(self, status, content, transcoded=False):
            """Google unpacks such an object whole, whatever range was asked for."""
            self.send_response(status)
            self.send_header("Content-Length", len(content))
            if transcoded:
                self.send_header("x-guploader-response-body-transformations", "gunzipped")
            self.end_headers()
            self.wfile.write(content)

    ThreadingHTTPServer(("127.0.0.1", port), lambda *ends: Handler(storage, *ends)).serve_forever()
