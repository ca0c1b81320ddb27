import contextlib
import json
import select

import httpx
import openai
import pytest
import schemathesis
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from raytrainer.serving import middleware
from raytrainer.serving.service import Service
from raytrainer.serving.settings import ServeSettings
from raytrainer.tokenizers.text import CharTokenizer
from tests.generation.models import write_tiny
from tests.serving.servers import serving
from tests.support import wait_for

JSON = {"Content-Type": "application/json"}
ENDLESS = {"max_tokens": 10**6, "temperature": 0}


def assert_refused(response, status, param=None):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["param"] == param and (param or "").rstrip("s") in error["message"]


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("frequency_penalty", 2.5),
        ("logit_bias", {"1": 101}),
        ("logit_bias", {"hello": 5}),
        ("logit_bias", {"300": 5}),
        ("min_tokens", 5),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}),
        ("best_of", 2),
        ("suffix", "end"),
        ("repetition_penalty", 0),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("max_tokens", 101),
        ("max_tokens", "16"),
        ("n", 33),
        ("n", 10**30),
        ("logprobs", 21),
        ("stop", ""),
        ("prompt", []),
        ("prompt", [[]]),
        ("prompt", ["a", [1]]),
        ("prompt", [-1]),
        ("prompt", [10**30]),
        ("prompt", [1] * 65),
        ("prompt", ["a"] * 33),
        ("prompt", "\ud800"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_parameter_is_refused_by_name(server, param, value):
    response = server.http.post("/v1/completions", content=json.dumps({param: value}), headers=JSON)
    assert_refused(response, 400, param)


def test_values_that_ask_for_nothing_are_accepted(server):
    neutral = {
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "best_of": 1,
        "ignore_eos": False,
        "suffix": None,
        "n": None,
        "user": "me",
    }
    assert server.text(seed=-1, **neutral) == server.text(seed=-1)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"n":' + b"9" * 5000 + b"}"], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    assert_refused(server.http.post("/v1/completions", content=body, headers=JSON), 400)


def test_unknown_routes_and_methods(server):
    assert_refused(server.http.get("/v1/embeddings"), 404)
    assert_refused(server.http.get("/v1/completions"), 405)


def test_a_large_body_with_or_without_a_declared_length(server):
    for content in (b" " * 20_001, iter([b" " * 10_000] * 3)):
        assert_refused(server.http.post("/v1/completions", content=content, headers=JSON), 413)


def test_a_body_that_stalls_or_trickles_is_timed_out_and_a_long_answer_is_not(small, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.2)
    with (
        small.stream(**ENDLESS) as events,
        small.half_request() as stalled,
        small.half_request() as trickling,
    ):
        while not select.select([trickling], [], [], 0.02)[0]:
            trickling.sendall(b" ")
        for client in (stalled, trickling):
            answer = client.recv(999)
            assert answer.startswith(b"HTTP/1.1 408") and b"connection: close" in answer
        assert "choices" in next(events) and small.metric("running_sequences") == 1


def test_past_a_crowd_of_stalled_bodies_another_gets_only_a_moment(server, monkeypatch):
    monkeypatch.setattr(middleware, "SLOW_BODIES", 1)
    monkeypatch.setattr(middleware, "_MOMENT_SECONDS", 0.1)
    with server.half_request() as first:
        server.http.get("/health")  # by its answer the first is being read
        with server.half_request() as second:
            assert select.select([first, second], [], [], 10)[0] == [second]


def test_a_key_guards_the_model_and_the_metrics(chat_model):
    with serving(chat_model, key="secret") as server:
        assert server.openai.models.list().data
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
            with httpx.Client(base_url=server.url, headers=headers) as stranger:
                for path in ("/v1/models", "/v1/completions", "/metrics"):
                    assert_refused(stranger.get(path), 401)
                assert {stranger.get(path).status_code for path in ("/", "/health", "/docs")} == {200}


def test_a_raised_prompt_limit_and_a_shortened_context(chat_model):
    with serving(chat_model, context=8, max_prompt_tokens=30) as server:
        assert server.text(prompt=list(range(1, 31)), seed=1) == server.text(
            prompt=list(range(26, 31)), seed=1
        )
        assert_refused(server.complete(prompt=[1] * 9, echo=True, logprobs=0), 400, "prompt")


@pytest.fixture
def small(tmp_path):
    model = write_tiny(tmp_path, tokenizer=CharTokenizer(map(chr, range(32, 500))))
    with serving(model, slots=2, max_queue=1, max_tokens=10**6) as server:
        yield server


@pytest.mark.slow
def test_a_short_request_passes_long_ones_and_a_full_server_says_so(small):
    with contextlib.ExitStack() as clients:
        streams = [clients.enter_context(small.stream(**ENDLESS)) for _ in range(3)]
        wait_for(lambda: small.metric("waiting_sequences") == 1)
        assert len(small.text(max_tokens=5, temperature=0)) == 5
        streams.append(clients.enter_context(small.stream(**ENDLESS)))
        assert_refused(refused := small.complete(max_tokens=5), 503)
        assert refused.headers["Retry-After"] == "1"
    wait_for(lambda: small.metric("sequences_total", finish="cancelled") == 4)
    assert small.metric("running_sequences") == small.metric("waiting_sequences") == 0
    assert len(small.text(max_tokens=70, temperature=0)) == 70


def test_requests_with_a_large_n_take_one_place_each(small):
    with small.stream(n=32, **ENDLESS), small.stream(n=32, **ENDLESS):
        assert len(small.text(max_tokens=5, temperature=0)) == 5
    wait_for(lambda: small.metric("sequences_total", finish="cancelled") == 64)
    assert small.metric("running_sequences") == small.metric("waiting_sequences") == 0


def test_a_character_that_the_tokenizer_lacks(small):
    assert "no id for '€'" in small.complete(prompt="€").json()["error"]["message"]


def test_broken_logits_fail_only_their_own_request(small):
    model = small.service.served.model
    model.transformer.embed.tokens.weight[model.tokenizer.encode("!")[0]] = torch.nan
    with small.stream(prompt="a", **ENDLESS) as other:
        assert_refused(small.complete(prompt="!"), 500)
        with pytest.raises(openai.APIError, match="not finite"):
            list(small.openai.completions.create(model="tiny", prompt="!", stream=True))
        assert "choices" in next(other) and small.metric("running_sequences") == 1


def test_a_step_that_raises_costs_its_requests_and_not_the_server(small, monkeypatch):
    def fail(*_):
        raise MemoryError("private detail")

    expected, served = small.text(seed=1), small.service.served
    with monkeypatch.context() as patch:
        patch.setattr("raytrainer.generation.engine.Engine._forward", fail)
        for _ in range(3):
            assert not served.batcher.broken
            assert_refused(response := small.complete(), 500)
    assert served.batcher.broken and "private" not in response.text
    assert small.text(seed=1) == expected and not served.batcher.broken


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    cases = [
        operation.ok().as_strategy(generation_mode=mode)
        for operation in schema.get_all_operations()
        for mode in (
            schemathesis.GenerationMode if operation.ok().body else [schemathesis.GenerationMode.POSITIVE]
        )
    ]
    statuses = set()

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.one_of(cases))
    def check(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or nearly all would end as 404
        statuses.add(
            case.call_and_validate(checks=[not_a_server_error, response_schema_conformance]).status_code
        )

    check()
    assert {200, 400} <= statuses


def test_a_cache_limit_below_one_context_is_warned_of(tmp_path, caplog):
    Service(ServeSettings(write_tiny(tmp_path), cache_bytes=100))
    assert "one sequence of 16 tokens takes 8,192 bytes" in caplog.text
