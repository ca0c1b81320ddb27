"""LoRA on CUDA, where the frozen matrices are held in 16 bits."""

import pytest

import raytrainer
from tests.gpu.support import NEEDS_CUDA, real
from tests.support import series

pytestmark = NEEDS_CUDA


@pytest.mark.parametrize(
    "keys",
    [real({}), real({"precision": "float16"}), real({"compile": True}), {"activation_checkpointing": True}],
    ids=str,
)
def test_an_adapter_follows_the_cpu_samples_and_loads_merged(tiny, tmp_path, keys):
    base = raytrainer.train(tiny({"run.device": "cpu", "model.mlp": "swiglu"}, "base")).dir
    tuning = {"init.model": base, "lora": {"rank": 4, "dropout": 0.1}, "optim.lr": 1e-2, "sample.count": 1}
    tuning |= {"train.steps": 3, "eval.windows": 4, "sample.max_tokens": 4}
    on_cpu = raytrainer.train(tiny(tuning | {"run.device": "cpu"}, "cpu")).dir
    on_gpu = raytrainer.train(tiny(tuning | {"run.device": "cuda", "train": keys}, "gpu")).dir
    assert series(on_gpu) == pytest.approx(series(on_cpu), rel=0.03)
    assert list((tmp_path / "gpu").glob("samples/*"))
    best = min(series(on_gpu, "val/loss"))
    assert raytrainer.evaluate(on_gpu, device="cpu")["val/loss"] == pytest.approx(best, rel=0.02)
