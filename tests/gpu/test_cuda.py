"""What only a CUDA device can show. None of it needs Ray."""

from importlib.util import find_spec

import pytest
import torch

import raytrainer
from tests.support import json_lines, series

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


def losses(config):
    return series(raytrainer.train(config).dir)


@pytest.mark.parametrize(
    "keys",
    [{"precision": "float32"}, {"precision": "bfloat16"}, {"precision": "float16"}, {"compile": True}],
    ids=str,
)
def test_cuda_follows_the_cpu_with_dropout_on(tiny, keys):
    on_cpu = losses(tiny({"run.device": "cpu", "model.dropout": 0.1}))
    on_gpu = losses(tiny({"run.device": "cuda", "model.dropout": 0.1, "train": keys}, "gpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.03)


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="Liger is not installed")
@pytest.mark.parametrize("mlp", ["geglu", "swiglu"])
def test_ligers_kernels_follow_the_plain_ones(tiny, mlp, capsys):
    with_liger = losses(tiny({"model.mlp": mlp}))
    assert "Liger)" in capsys.readouterr().err
    assert with_liger == pytest.approx(
        losses(tiny({"model.mlp": mlp, "train.liger": False}, "plain")), rel=0.02
    )


@pytest.mark.skipif(not find_spec("pynvml"), reason="nvidia-ml-py is not installed")
def test_energy_is_measured_and_a_checkpoint_moves_to_the_cpu(tiny):
    run = raytrainer.train(tiny({"train.steps": 300})).dir
    assert json_lines(run)[-1]["energy/kwh"] > 0
    assert raytrainer.resume(run, {"run.device": "cpu", "train.steps": 302}).state == "finished"
