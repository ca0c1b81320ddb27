from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from raytrainer import UserError
from raytrainer.data.rng import KeyedRNG
from raytrainer.tasks.sound import SoundRequest
from tests.audio.test_music import random_windows, untrained

TAGGED = {"music.tags": ["Slow", "jazz", "rock"], "model.token_shift": True, "model.kv_heads": 1}


def test_guidance_extrapolates_from_the_untagged_logits():
    task, model = untrained(TAGGED | {"sample.guidance": 3})
    inputs = {"inputs": torch.tensor(random_windows(task, 1)["tokens"][:, :20])}
    tagged, untagged = (model.logits(inputs | {"tags": torch.tensor([[on, 0, on]])}) for on in (1, 0))
    assert not torch.allclose(tagged, untagged, atol=0.01)
    extras = task.sound_prompt(SoundRequest(tags="JAZZ, slow")).extra_inputs([], 0)
    guided = model.logits(inputs | {name: part[None] for name, part in extras.items()})
    torch.testing.assert_close(guided, untagged + 3 * (tagged - untagged), atol=1e-4, rtol=1e-4)


def test_training_hides_tags_at_times():
    task, _ = untrained(TAGGED | {"music.tag_dropout": 0.25})
    rows = {"tags": np.tile([True, False, True], (4000, 1))}
    shown = task.tag_inputs(rows, KeyedRNG(0, 0, range(4000)))["tags"]
    assert not shown[:, 1].any()
    assert (shown.sum(1).long().bincount() / 4000).tolist() == pytest.approx([0.25, 0.33, 0.42], abs=0.03)
    assert task.tag_inputs(rows, None)["tags"].tolist() == rows["tags"].tolist()


def test_an_unknown_tag_is_refused():
    task, _ = untrained(TAGGED)
    with pytest.raises(UserError, match=r"no tag 'jaz'; did you mean jazz\?"):
        task.sound_prompt(SoundRequest(tags="jaz"))
    with pytest.raises(UserError, match="it has jazz, rock, slow"):
        task.sound_prompt(SoundRequest(tags="qqq"))
    with pytest.raises(UserError, match="guidance steers towards tags; give some of jazz, rock, slow"):
        task.sound_prompt(SoundRequest(scales={"guidance": 3}))


def test_threads_keep_their_own_tags():
    _, model = untrained(TAGGED)
    batches = [{"inputs": torch.arange(20)[None], "tags": row[None]} for row in torch.eye(3)]
    alone = [model.logits(batch) for batch in batches]
    with ThreadPoolExecutor(3) as threads:
        torch.testing.assert_close(list(threads.map(model.logits, batches * 10)), alone * 10)
