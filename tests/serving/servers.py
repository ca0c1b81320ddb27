"""The real app on a real socket, in this process and without Ray."""

import contextlib
import json
import socket
import threading
from dataclasses import dataclass

import httpx
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from raytrainer.serving.app import create_app
from raytrainer.serving.service import Service
from raytrainer.serving.settings import ServeSettings, key_digest
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.support import wait_for

CHAT_TEMPLATE = """{% for message in messages %}
    {% if loop.last and message.role == 'system' %}{{ raise_exception('end with a user') }}{% endif %}
{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


def chat_tokenizer(template=CHAT_TEMPLATE):
    plain = SubwordTokenizer.train(["user: hello there, assistant: hello, naïve 東京 system"] * 2, 300)
    settings = json.dumps({"chat_template": template, "eos_token": "<|endoftext|>"})
    return SubwordTokenizer(plain.files() | {"tokenizer_config.json": settings.encode()})


@dataclass
class Server:
    url: str
    key: str | None = None
    service: Service | None = None

    def __post_init__(self):
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=60, limits=limits, trust_env=False
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)

    def text(self, **body):
        return self.complete(**body).raise_for_status().json()["choices"][0]["text"]

    @contextlib.contextmanager
    def stream(self, **body):
        """The events of a streamed completion. Leaving closes the connection."""
        with self.http.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
            yield (line.removeprefix("data: ") for line in response.raise_for_status().iter_lines() if line)

    def send(self, body, length=None):
        """A socket that has sent a completion's body, and from which nothing is read."""
        client, url = socket.socket(), httpx.URL(self.url)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(60)
        client.connect((url.host, url.port))
        lines = ["POST /v1/completions HTTP/1.1", "Host: a", f"Authorization: Bearer {self.key}"]
        lines += ["Content-Type: application/json", f"Content-Length: {length or len(body)}", "", body]
        client.sendall("\r\n".join(lines).encode())
        return client

    def half_request(self):
        return self.send("{", length=9999)

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        every = (sample for family in families for sample in family.samples)
        return [
            one for one in every if one.name == f"raytrainer_{name}" and labels.items() <= one.labels.items()
        ]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name, **labels))


@contextlib.contextmanager
def serving(model, key=None, **settings):
    service = Service(ServeSettings(model, **{"name": "tiny", "threads": 1, **settings}))
    with listening(create_app(service, key and key_digest(key))) as url:
        yield Server(url, key, service)


@contextlib.contextmanager
def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_level="warning", timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
