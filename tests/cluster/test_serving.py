"""One real deployment of two replicas, shared by the tests of what Ray adds."""

import contextlib
import http.client
import json
import re
import selectors
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml

import raytrainer
from raytrainer.serving.settings import API_KEY_VARIABLE
from tests.generation.models import write_tiny
from tests.serving.servers import Server, chat_tokenizer
from tests.support import free_port, wait_for

ENDLESS = {"prompt": "hello", "max_tokens": 10**6, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), tokenizer=chat_tokenizer(), context=64)


@pytest.fixture(scope="module")
def server(ray_cluster, model):
    settings = {"name": "tiny", "replicas": 2, "slots": 2, "max_queue": 1, "max_tokens": 10**6}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(API_KEY_VARIABLE, "secret")
        with raytrainer.serve(model, port=free_port(), **settings) as url:
            yield Server(url, "secret")


def running(server):
    return {sample.labels["replica"]: sample.value for sample in server.samples("running_sequences")}


def replicas():
    from ray.serve.context import _get_global_client

    deployments = _get_global_client().get_serve_details()["applications"]["raytrainer"]["deployments"]
    return deployments["Model"]["replicas"]


def answered(clients, seconds):
    """Those of the sockets that have an answer, as soon as any has."""
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


def first_error(clients):
    """The status and the error's code of the first answer on any of these sockets."""
    client, *_ = answered(clients, 20)
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, json.load(response)["error"]["code"]


def test_a_replicas_warning_reaches_the_command(server, caplog):
    server.text(max_token=5)
    wait_for(lambda: "unknown field 'max_token'" in caplog.text)


def test_the_openai_client(server, model):
    client, options = server.openai, {"model": "tiny", "seed": 1, "max_tokens": 20, "temperature": 1}
    expected = raytrainer.load(model).generate("hello", seed=1, max_tokens=20, temperature=1)
    assert [card.id for card in client.models.list()] == ["tiny"]
    assert client.completions.create(prompt="hello", **options).choices[0].text == expected
    chunks = client.completions.create(prompt="hello", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    options["messages"] = [{"role": "user", "content": "hello"}]
    answer = client.chat.completions.create(**options).choices[0].message.content
    with client.chat.completions.stream(**options) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == answer
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        client.chat.completions.create(extra_body={"min_tokens": 1}, **options)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_pages_and_limits_through_the_proxy(server):
    assert "playground" in httpx.get(server.url).text
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}
    assert "/v1/completions" in httpx.get(f"{server.url}/openapi.json").json()["paths"]
    assert server.complete(prompt="a" * 2**20).status_code == 413


def test_nothing_listens_beyond_loopback(server):
    addresses = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            addresses |= {one.laddr.ip for one in process.net_connections() if one.status == "LISTEN"}
    assert addresses - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


def test_a_client_that_leaves_frees_its_place_even_if_it_does_not_stream(server):
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/completions", json=ENDLESS, timeout=1)
    with server.stream(**ENDLESS) as events:
        next(events)
    wait_for(lambda: server.metric("sequences_total", finish="cancelled") == 2)
    assert list(running(server).values()) == [0, 0]


def test_a_second_server_is_refused(server, model):
    with pytest.raises(raytrainer.UserError, match="already runs"), raytrainer.serve(model, port=free_port()):
        pass


def test_stalled_uploads_block_no_route(server):
    with contextlib.ExitStack() as clients:
        stalled = [clients.enter_context(server.half_request()) for _ in range(200)]
        assert server.http.get("/health").is_success and server.text(max_tokens=1) is not None
        assert answered(stalled, 0) == []  # none has had to time out first


def test_a_full_proxy_refuses_in_openais_shape(server):
    with contextlib.ExitStack() as stack:
        for process in (psutil.Process(replica["pid"]) for replica in replicas()):
            process.suspend()
            stack.callback(process.resume)
        # Each replica is sent 325, and the proxy queues 67.
        clients = [stack.enter_context(server.half_request()) for _ in range(750)]
        assert first_error(clients) == (503, "proxy_error")
    wait_for(lambda: server.http.get("/health").is_success and list(running(server).values()) == [0, 0])


def test_a_killed_replica_loses_only_its_own_requests_and_comes_back(server):
    victim, survivor = replicas()

    def sent_to(replica, send):
        """Ray chooses the replica, so a request that goes to the other one is taken back."""
        before = running(server)
        while True:
            with contextlib.ExitStack() as attempt:
                client = attempt.enter_context(send())
                wait_for(lambda: running(server) != before)
                if running(server)[replica["replica_id"]] > before[replica["replica_id"]]:
                    clients.push(attempt.pop_all())
                    return client
            wait_for(lambda: running(server) == before)

    with contextlib.ExitStack() as clients:
        lost, kept = (sent_to(each, lambda: server.stream(**ENDLESS)) for each in (victim, survivor))
        whole = sent_to(victim, lambda: server.send(json.dumps(ENDLESS)))
        psutil.Process(victim["pid"]).kill()

        assert json.loads(list(lost)[-1])["error"]["code"] == "replica_lost"
        assert first_error([whole]) == (503, "replica_lost")
        assert len({server.text(seed=1) for _ in range(10)}) == 1
        (written,) = server.samples("generated_tokens_total", replica=survivor["replica_id"])
        for _ in range(int(written.value)):  # more than it had written by now
            assert json.loads(next(kept))["choices"]
    wait_for(lambda: len(running(server).keys() - {victim["replica_id"]}) == 2)


def test_the_config_file_of_the_manual_builds_an_autoscaling_application(ray_cluster, monkeypatch):
    from ray._common.utils import import_attr
    from ray.serve.schema import ServeDeploySchema

    manual = (Path(raytrainer.__file__).parent.parent / "docs" / "serving.md").read_text()
    file = ServeDeploySchema(**yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.S)[1]))
    build, args = import_attr(file.applications[0].import_path), file.applications[0].args
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    with pytest.raises(raytrainer.UserError, match="no_auth"):
        build(args)
    monkeypatch.setenv(API_KEY_VARIABLE, "secret")
    with pytest.raises(raytrainer.UserError, match="did you mean replicas"):
        build({**args, "replica": 2})
    deployment = build(args)._bound_deployment
    scaling = deployment._deployment_config.autoscaling_config
    assert (scaling.min_replicas, scaling.max_replicas) == (1, 4)
    assert "secret" not in repr(deployment.init_args)
