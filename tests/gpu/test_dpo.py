"""DPO on CUDA, where a pair's prompt is shared in fixed shapes and attention takes no mask."""

import pytest

import raytrainer
from tests.gpu.support import NEEDS_CUDA, real
from tests.preferences import furnish, tiny_dpo
from tests.support import series

pytestmark = NEEDS_CUDA


@pytest.mark.parametrize("rank", [None, real(4)])
@pytest.mark.parametrize(
    "keys",
    [
        real({"precision": "float32"}),
        {"precision": "bfloat16"},
        real({"precision": "bfloat16", "compile": True}),
    ],
    ids=str,
)
def test_a_run_follows_the_cpu_and_eval_repeats_its_validation(tmp_path, rank, keys):
    home, values = furnish(tmp_path), {"lora.rank": rank, "train.steps": 3, "eval.windows": 2}
    on_cpu = raytrainer.train(tiny_dpo(home, home / "cpu", values)).dir
    on_gpu = raytrainer.train(
        tiny_dpo(home, home / "gpu", values | {"run.device": "cuda", "train": keys})
    ).dir
    for key in ("train/loss", "val/loss", "val/reward_margin"):
        assert series(on_gpu, key) == pytest.approx(series(on_cpu, key), rel=0.1, abs=0.02)
    assert raytrainer.evaluate(on_gpu)["val/loss"] == pytest.approx(min(series(on_gpu, "val/loss")), rel=0.02)
