"""The proxy's middleware on a real socket. tests/cluster/test_serving.py has it in Ray's own proxy."""

import asyncio
import json
import threading

import pytest
from starlette.responses import PlainTextResponse

from raytrainer.serving import proxy
from tests.serving.servers import Server, listening

EVENT = b"data: " + b"1" * 50_000 + b"\n\n"
START = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}


def behind_proxy(app):
    async def http_only(scope, receive, send):
        if scope["type"] == "http":
            await app(scope, receive, send)

    return listening(proxy.ProxyMiddleware(http_only))


class EndlessStream:
    """Writes until its client leaves, as a replica does."""

    def __init__(self):
        self.cancelled = threading.Event()

    async def __call__(self, scope, receive, send):
        await receive()
        left = asyncio.ensure_future(receive())
        await send(START)
        while not left.done():
            await send({"type": "http.response.body", "body": EVENT, "more_body": True})
            await asyncio.sleep(0.001)
        self.cancelled.set()


def test_a_stream_that_is_not_read_is_cancelled_and_ends_with_an_error(monkeypatch):
    monkeypatch.setattr(proxy, "BACKLOG_SECONDS", 0.05)
    with behind_proxy(app := EndlessStream()) as url, Server(url).stream() as events:
        assert app.cancelled.wait(30)
        *whole, last = events
    assert set(whole) == {"1" * 50_000} and json.loads(last)["error"]["code"] == "client_too_slow"


def test_a_stream_that_is_read_goes_on_past_the_backlog():
    with behind_proxy(app := EndlessStream()) as url:
        with Server(url).stream() as events:
            assert all(next(events).isdigit() for _ in range(2 * proxy.BACKLOG_BYTES // len(EVENT)))
        assert app.cancelled.wait(30)


def test_a_client_that_takes_nothing_is_dropped(monkeypatch):
    monkeypatch.setattr(proxy, "BACKLOG_SECONDS", 999)
    monkeypatch.setattr(proxy, "SEND_SECONDS", 0.1)
    with behind_proxy(app := EndlessStream()) as url, Server(url).send("{}"):
        assert app.cancelled.wait(30)


async def silent(scope, receive, send):
    """What Ray's proxy sends when the replica dies before its answer."""


@pytest.mark.parametrize(
    ("app", "code"), [(PlainTextResponse("full", 503), "proxy_error"), (silent, "replica_lost")]
)
def test_the_failures_of_the_proxy_get_openais_shape(app, code):
    with behind_proxy(app) as url:
        response = Server(url).complete()
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert response.json()["error"]["code"] == code
