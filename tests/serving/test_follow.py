import json

import pytest

import raytrainer
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import best_first
from tests.serving.servers import serving
from tests.support import wait_for

GREEDY = {"prompt": "the ", "temperature": 0}


def step(server):
    return server.openai.models.retrieve("tiny").step


@pytest.mark.slow
def test_new_requests_get_the_new_best_and_open_ones_keep_their_own(tiny):
    config = tiny({"train.steps": 3})
    raytrainer.train(config)
    old = raytrainer.load(config.run.dir)
    with (
        serving(config.run.dir, follow=True, follow_seconds=0.05, max_tokens=10**6) as server,
        server.stream(**GREEDY, max_tokens=10**6) as events,
    ):
        chunks = [json.loads(next(events))]
        raytrainer.resume(config.run.dir, {"train.steps": 30})
        new = raytrainer.load(config.run.dir)
        wait_for(lambda: step(server) == new.step)
        assert new.step > old.step
        assert (
            server.text(**GREEDY)
            == new.generate(**GREEDY, max_tokens=16)
            != old.generate(**GREEDY, max_tokens=16)
        )
        written = server.metric("generated_tokens_total")
        chunks += [json.loads(next(events)) for _ in range(int(written))]  # so some came after the change
    assert {chunk["system_fingerprint"] for chunk in chunks} == {f"step-{old.step}"}
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks).startswith(
        old.generate(**GREEDY, max_tokens=99)
    )


@pytest.mark.slow
def test_a_damaged_checkpoint_changes_nothing(tiny, caplog):
    config = tiny({"train.steps": 3})
    raytrainer.train(config)
    with serving(config.run.dir, follow=True, follow_seconds=3600) as server:
        before = step(server), server.text(**GREEDY)
        raytrainer.resume(config.run.dir, {"train.steps": 30})
        best_first(Folder.at(config.run.dir))[0].write("weights.safetensors", b"cut short")
        for _ in range(2):
            server.service.catch_up()
        assert (step(server), server.text(**GREEDY)) == before
    assert caplog.text.count("still serving step") == 1
