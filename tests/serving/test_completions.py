from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import openai
import pytest
import torch

import raytrainer


@pytest.fixture(scope="module")
def model(chat_model):
    return raytrainer.load(chat_model)


def create(server, **options):
    return server.openai.completions.create(**{"model": "tiny", "prompt": "hello", "seed": 1, **options})


def test_the_server_writes_what_the_python_api_writes(server, model):
    added = {"top_k": 40, "min_p": 0.02, "repetition_penalty": 1.3}
    shared = {"temperature": 0.9, "top_p": 0.95, "max_tokens": 90, "seed": 3}
    shared |= {"frequency_penalty": 0.7, "presence_penalty": -0.4, "logit_bias": {"70": 3, "0": -100}}
    reply = create(server, **shared, extra_body=added)
    assert reply.choices[0].text == model.generate("hello", **shared, **added)
    assert (reply.object, reply.model, reply.system_fingerprint) == ("text_completion", "tiny", "step-7")


def test_defaults_are_openais(server, model):
    reply, read = create(server), len(model.tokenizer.encode("hello"))
    assert reply.choices[0].text == model.generate("hello", seed=1, temperature=1, max_tokens=16)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.to_dict() == {
        "prompt_tokens": read,
        "completion_tokens": 16,
        "total_tokens": read + 16,
        "prompt_tokens_details": {"cached_tokens": ANY},
    }


def test_a_raw_prompt_may_spell_a_special_token(server, model):
    ids = [
        *model.tokenizer.encode("hello").tolist(),
        model.tokenizer.end_of_text,
        *model.tokenizer.encode("a").tolist(),
    ]
    reply = create(server, prompt="hello<|endoftext|>a", echo=True, logprobs=0, max_tokens=4)
    assert reply.usage.prompt_tokens == len(ids)
    assert reply.choices[0].text == "hello<|endoftext|>a" + server.text(prompt=ids, seed=1, max_tokens=4)
    assert reply.choices[0].logprobs.text_offset[len(ids) - 2 : len(ids) + 1] == [5, 18, 19]


def test_choices_are_ordered_by_prompt_and_then_by_n(server, model):
    prompts = ["hello", "東京 there"]
    ids = [model.tokenizer.encode(prompt).tolist() for prompt in prompts]
    reply = create(server, prompt=prompts, n=2)
    texts = [choice.text for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert texts[2] == create(server, prompt=prompts[1]).choices[0].text == server.text(prompt=ids[1], seed=1)
    assert texts == [choice.text for choice in create(server, prompt=ids, n=2).choices]
    assert reply.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(server, echo):
    options = {"prompt": ["hello", "naïve"], "n": 2, "max_tokens": 30, "logprobs": 2, "echo": echo}
    whole = create(server, **options)
    *chunks, last = create(server, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        for field in ("tokens", "text_offset"):
            joined = [item for piece in pieces for item in getattr(piece.logprobs, field)]
            assert joined == getattr(choice.logprobs, field)


def test_stop_strings(server):
    text = create(server, max_tokens=40).choices[0].text
    stop = text[20:23]
    (choice,) = create(server, max_tokens=40, stop=["never written", stop]).choices
    assert (choice.text, choice.finish_reason) == (text.split(stop)[0], "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in create(server, max_tokens=40, stop=stop, stream=True))
        == choice.text
    )


def test_the_end_of_text_token_stops_and_is_scored_but_not_shown(server):
    choices = create(server, n=16, max_tokens=60, logprobs=0, temperature=2).choices
    ended = [choice for choice in choices if choice.finish_reason == "stop"]
    assert {choice.logprobs.tokens[-1] for choice in ended} == {"<|endoftext|>"}
    assert not any("endoftext" in choice.text for choice in ended)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_the_model_does(server, model, max_tokens):
    prompt = "hello there, assistant"
    (choice,) = create(server, prompt=prompt, echo=True, logprobs=3, max_tokens=max_tokens).choices
    ids, got = torch.tensor(model.tokenizer.encode(prompt)).long(), choice.logprobs
    logprobs = model.transformer.logits({"inputs": ids[None]})[0].log_softmax(-1)
    assert choice.text.startswith(prompt) and len(got.tokens) == len(ids) + max_tokens
    assert got.token_logprobs[0] is None and got.top_logprobs[0] is None
    for at in range(1, len(ids)):
        assert got.token_logprobs[at] == pytest.approx(logprobs[at - 1, ids[at]].item(), abs=1e-4)
        top = sorted(got.top_logprobs[at].values(), reverse=True)[:3]
        assert top == pytest.approx(logprobs[at - 1].topk(3).values.tolist(), abs=1e-4)
        assert got.top_logprobs[at][got.tokens[at]] == got.token_logprobs[at]
        assert prompt[got.text_offset[at] :].startswith(got.tokens[at])


def test_half_a_character_is_spelled_as_bytes(server):
    (choice,) = create(server, prompt="é", echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9"]


def test_a_request_for_no_tokens_is_answered(server):
    reply = create(server, max_tokens=0, echo=True)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("hello", "length")
    assert reply.usage.completion_tokens == 0


@pytest.mark.slow
def test_a_request_gets_the_same_text_alone_and_in_a_crowd(server):
    bodies = [
        {
            "prompt": "hello " * (n % 7),
            "seed": n,
            "temperature": n / 12,
            "min_p": n % 3 / 10,
            "max_tokens": 3 * n,
        }
        for n in range(24)
    ]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(lambda body: server.text(**body), bodies)) == [
            server.text(**body) for body in bodies
        ]


def test_models(server):
    (listed,) = server.openai.models.list()
    assert listed == server.openai.models.retrieve("tiny")
    assert (listed.id, listed.limits["context"], listed.limits["max_tokens"]) == ("tiny", 64, 100)


def test_a_request_cannot_name_a_file(server, chat_model):
    with pytest.raises(openai.NotFoundError) as caught:
        create(server, model=chat_model)
    assert caught.value.code == "model_not_found"


def test_metrics_count_what_was_served(server):
    def counts():
        served = server.metric("requests_total", route="/v1/completions", status="200")
        return served, server.metric("generated_tokens_total"), server.metric("first_token_seconds_count")

    before, usage = counts(), create(server, n=2).usage
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, usage.completion_tokens, 2]
    assert server.metric("running_sequences") == server.metric("waiting_sequences") == 0


def test_only_requests_with_one_cache_key_share_a_prefix(server):
    def cached(key):
        usage = server.complete(prompt=list(range(20)), max_tokens=1, prompt_cache_key=key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("mine", "mine", "yours")] == [0, 16, 0]
