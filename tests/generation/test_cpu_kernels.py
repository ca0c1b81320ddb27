"""The compiled kernels against their plain forms in torch."""

import ctypes
import logging
import platform
from pathlib import Path
from unittest import mock

import pytest
import torch

from raytrainer.generation import cpu_kernels
from raytrainer.generation.cpu_graph import CPUGraph
from raytrainer.generation.engine import Engine
from raytrainer.generation.int8 import Int8Linear
from raytrainer.generation.model import Model
from raytrainer.model.devices import using_threads
from raytrainer.model.kernels import swiglu
from tests.generation.models import VARIANTS, tiny_model, tiny_stored
from tests.generation.test_engine import assert_same, job
from tests.generation.test_int8 import randn
from tests.support import unavailable

SHAPES = VARIANTS | {
    "wide-heads": {"head_size": 40, "rope_fraction": 0.5, "zero_centered_norm": True, "sliding_window": 40},
    "across-heads": {"qk_norm_across_heads": True, "norm_position": "post"},
}


@pytest.fixture(autouse=True)
def compiled():
    if reason := cpu_kernels.why_unavailable():
        unavailable(reason)


@pytest.fixture
def new_process():
    """Call it to forget the loaded kernels."""

    def forget():
        cpu_kernels._library.cache_clear()
        cpu_kernels.why_unavailable.cache_clear()

    yield forget
    forget()


def decoded(model):
    jobs = [job(70, 8), job(1, 12, seed=1), job(30, 6, seed=2)]
    engine = Engine.for_requests(model, jobs)
    engine.piece_tokens = 32  # so that pieces of prompts and single tokens share steps
    if engine.graphs:
        engine.graphs.eager_steps = 1
    engine.run()
    assert not engine.graphs or any(graph.captured for graph in engine.graphs._graphs.values())
    return jobs


def assert_products_equal_eager_ones():
    for inputs, outputs in ((192, 300), (33, 32)):
        weight, bias = randn(outputs, inputs) / inputs**0.5, randn(outputs)
        linear = Int8Linear(weight, bias)
        with mock.patch.object(cpu_kernels, "why_unavailable", lambda: "no compiler"):
            eager = Int8Linear(weight, bias)
        for rows in (*range(1, 10), 19):
            x = randn(rows, 1, 2 * inputs)[..., ::2]
            torch.testing.assert_close(linear(x), eager(x), atol=2e-4, rtol=0)
        x[0, 0, -1] = torch.nan
        assert linear(x).isnan().all(-1).flatten().tolist() == [True] + [False] * 18


def test_int8_products_equal_eager_ones_for_any_number_of_rows():
    with using_threads(2):
        assert_products_equal_eager_ones()


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_every_kind_of_model_decodes_as_without_the_kernels(shape):
    model = tiny_model(**SHAPES[shape], context=80).requires_grad_(False)
    expected, weights = decoded(model), model.weights()
    cpu_kernels.install(model)
    assert Engine(model).graphs and model.weights().keys() == weights.keys()
    assert_same(decoded(model), expected)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("without", ["avx512f", "avx"])
def test_the_kernels_of_lesser_cpus_agree(without, monkeypatch, new_process):
    monkeypatch.setenv("CFLAGS", f"-mno-{without}")
    if without == "avx":  # and a compiler that lacks OpenMP
        monkeypatch.setenv("CC", """sh -c 'case "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@"' cc""")
    new_process()
    assert ctypes.c_long.in_dll(cpu_kernels._library(), "tile").value <= (8 if without == "avx" else 16)
    assert_products_equal_eager_ones()
    test_every_kind_of_model_decodes_as_without_the_kernels("wide-heads")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_int8_warns_and_writes_the_same_text(compiler, monkeypatch, new_process, caplog):
    stored = tiny_stored(context=64)
    expected = Model(stored, quantize="int8").generate("Once", seed=1, max_tokens=20)
    monkeypatch.setenv("CC", compiler)
    new_process()
    with caplog.at_level(logging.WARNING):
        model = Model(stored, quantize="int8")
    assert not cpu_kernels.is_installed(model.transformer)
    assert model.generate("Once", seed=1, max_tokens=20) == expected
    (warning,) = caplog.messages
    assert compiler in warning and "install gcc" in warning


def test_a_later_process_finds_the_kernels_on_disk(new_process):
    before = Path(cpu_kernels._library()._name).stat()
    new_process()
    assert Path(cpu_kernels._library()._name).stat().st_ino == before.st_ino


@pytest.mark.parametrize(
    ("function", "replayable"),
    [
        (lambda x: x.T.reshape(-1).sin().add_(torch.zeros(6).add_(1)), True),
        (lambda x: torch.cat(x.max(1)), True),
        (lambda x: x * x.sum().item(), False),
        (lambda x: x[x > 0], False),
    ],
)
@torch.inference_mode()
def test_a_recording_repeats_a_function_or_says_that_it_cannot(function, replayable):
    x = randn(2, 3)
    with (graph := CPUGraph()):
        y = function(x)
    assert graph.replayable == replayable
    x.neg_()
    graph.replay()
    assert not replayable or torch.equal(y, function(x))


@torch.inference_mode()
def test_a_recording_reuses_memory_but_not_that_of_a_living_view():
    def function(x):
        early = x.cos()[1]
        for _ in range(20):
            x = (x + early).sin()
        return x

    x = randn(2, 3)
    with (graph := CPUGraph()):
        y = function(x)
    x.neg_()
    graph.replay()
    assert torch.equal(y, function(x)) and len(graph._buffers) == 4


@torch.inference_mode()
def test_swiglu_equals_torchs_for_any_gate():
    gates = torch.cat([torch.linspace(-120, 120, 997), torch.tensor([-1e30, 1e30, 0, torch.nan])])
    x = torch.cat([gates, randn(len(gates))]).repeat(3, 1)
    torch.testing.assert_close(
        cpu_kernels.compiled_swiglu(x), swiglu(x), rtol=1e-5, atol=1e-30, equal_nan=True
    )


def test_a_model_that_was_made_bfloat16_leaves_the_kernels():
    model = Model(tiny_stored(), "cpu")
    model.generate(max_tokens=2)
    model.transformer.bfloat16()
    assert not Engine(model.transformer).cache.compiled
    assert model.generate(max_tokens=12, seed=1)


def test_a_kernel_refuses_what_does_not_fit():
    with pytest.raises(ValueError, match="64 inputs"):
        Int8Linear(randn(8, 64), None)(randn(2, 32))
