"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as the real client uses."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

WRITER, READER = "hf_writer0123456789", "hf_reader0123456789"


@dataclass
class Repo:
    private: bool = False
    commits: list = field(default_factory=lambda: [("Initial commit", {".gitattributes": b""})])

    @property
    def files(self):
        return self.commits[-1][1]

    def sha(self, revision):
        return f"{len(self.commits):040x}" if revision == "main" else revision

    def at(self, revision):
        return self.commits[int(self.sha(revision), 16) - 1][1]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.large_files, self.requests = {}, {}, []
        self.failing_commits = 0
        self.refusals = {}
        """By action, such as commit, the status and the message that answer it."""
        self.open_for_commits = threading.Event()
        self.open_for_commits.set()


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        hub, path = self.server, self.path.split("?")[0]
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append(path)
        if path.startswith("/upload/"):
            hub.large_files[path.removeprefix("/upload/")] = self.body
            return self.reply({})
        if self.token not in (WRITER, READER, ""):
            return self.reply({"error": f"Invalid token {self.token}"}, 401)
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.reply({"name": "ada"})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        match = re.fullmatch(
            r"(?:/api/models|/api)?/((?:datasets/)?[\w-]+/[\w-]+)(?:\.git)?/?([^/]*)/?([^/]*)/?(.*)", path
        )
        repo = hub.repos.get(match[1]) if match else None
        if repo is None or (repo.private and not self.token):
            return self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        if match[2] in ("auth-check", "preupload", "info", "commit") and self.token != WRITER:
            return self.reply({"error": f"{self.token} may not write"}, 403)
        if refusal := hub.refusals.get(match[2]):
            return self.reply({"error": f"{refusal[1]} ({self.token})"}, refusal[0])
        action = getattr(self, (match[2] or "revision").replace("-", "_"))
        return action(repo, match[3] or "main", match[4])

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def create(self, request):
        name = f"{request['organization']}/{request['name']}"
        if self.token != WRITER:
            return self.reply({"error": "Forbidden"}, 403)
        status = 409 if name in self.server.repos else 200
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repos.setdefault(name, Repo(private))
        return self.reply({"url": f"{self.server.url}/{name}"}, status)

    def auth_check(self, repo, *_):
        self.reply({})

    def revision(self, repo, revision, _):
        self.reply({"id": "model", "sha": repo.sha(revision)})

    def tree(self, repo, revision, _):
        self.reply(
            [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in repo.at(revision).items()
            ]
        )

    def resolve(self, repo, revision, name):
        if (content := repo.at(revision).get(name)) is None:
            return self.reply({"error": "Entry not found"}, 404, {"X-Error-Code": "EntryNotFound"})
        etag = hashlib.sha1(content).hexdigest()
        return self.reply(content, headers={"X-Repo-Commit": repo.sha(revision), "ETag": f'"{etag}"'})

    def preupload(self, repo, *_):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
        self.reply({"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]})

    def info(self, repo, *_):
        """Git LFS's batch request."""
        objects = json.loads(self.body)["objects"]
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/upload/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def commit(self, repo, *_):
        hub = self.server
        hub.open_for_commits.wait()
        if hub.failing_commits:
            hub.failing_commits -= 1
            return self.reply({"error": f"Failed for {self.token}"}, 500)
        header, *changes = map(json.loads, self.body.splitlines())
        files = dict(repo.files)
        for change in changes:
            value = change["value"]
            if change["key"] == "deletedFile":
                del files[value["path"]]
            elif change["key"] == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        repo.commits.append((header["value"]["summary"], files))
        sha = repo.sha("main")
        return self.reply({"commitOid": sha, "commitUrl": f"{hub.url}/ada/model/commit/{sha}"})

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stand_in_hub(folder):
    """Points the real client at a new stand-in, with a writer's token and a cache in `folder`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "hub-cache"),
            "HF_TOKEN_PATH": str(folder / "no-login"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.setenv("HF_TOKEN", WRITER)
        patch.chdir(folder)
        try:
            yield hub
        finally:
            hub.open_for_commits.set()
            hub.shutdown()
