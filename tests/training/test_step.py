"""What makes a step fast on a GPU, as far as a CPU can show it."""

import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import raytrainer
from raytrainer.distributed.world import World
from tests.cluster.support import config_file
from tests.music import tiny_music
from tests.pairs import tiny_fine, write_folders
from tests.support import assert_same_run, events
from tests.training.support import on_gloo, spec_of, started, traced, train_in

ALONE = World(torch.device("cpu"))


@pytest.fixture
def config_of(tiny, tmp_path):
    def make(kind, keys):
        if kind.startswith("music"):
            music = {"softmax": "full" if kind == "music-full" else "level", "curriculum": "later" in kind}
            return tiny_music(tmp_path / "run", keys | {"music": music, "train.steps": 10})
        if kind == "fine":
            return tiny_fine(write_folders(tmp_path / "codes"), tmp_path / "run", keys)
        return tiny(keys | ({"task.name": "wave"} if kind == "wave" else {"model.style": kind}))

    return make


def waits_in_a_step(steps):
    """The operations that need a tensor's values on the host, which on a GPU waits for all before them."""
    seen = []

    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu"):
                seen.append(function.__name__)
            return function(*args, **kwargs or {})

    class Values(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                *function.tags
            }
            if function is torch.ops.aten.index.Tensor:
                needs_values = any(index is not None and index.dtype == torch.bool for index in args[1])
            if needs_values:
                seen.append(str(function))
            return function(*args, **kwargs or {})

    next(steps)
    with Copies(), Values():
        next(steps)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["modern", "classic", "wave", "fine", "music-full", "music-later"])
def test_a_step_waits_for_the_device_once_and_attends_with_the_flash_kernel(config_of, kind):
    keys = {"train.micro_batch_size": 2, "model.dropout": 0.1, "clip.norm": 1e-3}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert waits_in_a_step(started(spec_of(config_of(kind, keys)), ALONE)) == ["tolist"]


def graphs_by_step(spec, world=ALONE, whole=True):
    """How many graphs there are after each of four steps. With `whole`, a break is an error."""
    graphs, compile = [], torch.compile

    def tracing(module, **options):
        return compile(
            module, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=whole, **options
        )

    torch._dynamo.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", tracing)
        return [len(graphs) for _ in zip(range(4), started(spec, world), strict=False)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classic", "wave", "fine", "music-level", "music-later"])
def test_the_model_compiles_once_and_to_one_graph(config_of, kind):
    keys = {
        "train.compile": True,
        "train.micro_batch_size": 2,
        "train.activation_checkpointing": kind == "classic",
    }
    assert graphs_by_step(spec_of(config_of(kind, keys))) == [1] * 4


@pytest.mark.slow
def test_a_sampled_softmax_compiles_once_though_its_candidates_vary(tiny):
    keys = {"train.compile": True, "train.sampled_softmax": 4}
    first, *later = graphs_by_step(spec_of(tiny(keys)), whole=False)
    assert later == [first] * 3


def _check_spread_steps(world, *jobs):
    for spec in jobs:
        assert waits_in_a_step(started(spec, world)) == ["tolist"]
        compiled = spec.config.with_values({"train": {"compile": True, "activation_checkpointing": True}})
        first, *later = graphs_by_step(dataclasses.replace(spec, config=compiled), world)
        assert later == [first] * 3
        assert 2 <= first <= 3, first  # cut at DDP's buckets, or into FSDP's blocks and the head


@pytest.mark.slow
def test_spread_over_workers_a_step_still_waits_once_and_compiles_once(tiny):
    keys = {"model": {"layers": 2, "dropout": 0.1}, "train": {"batch_size": 4, "micro_batch_size": 1}}
    ddp = {"model.width": 192, "optim.name": "adamw"}  # wide enough for two buckets
    jobs = [spec_of(tiny(keys | more)) for more in (ddp, {"train.sharding": "full"})]
    assert on_gloo(_check_spread_steps, 2, *jobs) == [0, 0]


def _check_inductor(world, *jobs):
    from torch._inductor import config, metrics

    config.fx_graph_cache = False  # or nothing would be generated on a second run
    config.cpp.vec_isa_ok = False  # probing and including the vector headers takes most of the time
    for spec in jobs:
        compiled = dataclasses.replace(spec, config=spec.config.with_values({"train.compile": True}))
        before = metrics.generated_kernel_count
        ours, eager = ([report.loss for report in started(one, world)] for one in (compiled, spec))
        assert ours == pytest.approx(eager, rel=1e-4)
        assert metrics.generated_kernel_count > before


@pytest.mark.slow
def test_inductors_kernels_give_the_eager_losses_under_ddp_and_fsdp(tiny):
    keys = {"model.style": "classic", "optim.lr": 1e-2, "train": {"steps": 3, "batch_size": 4}}
    jobs = [spec_of(tiny(keys | {"train.sharding": sharding})) for sharding in ("none", "full")]
    assert on_gloo(_check_inductor, 2, *jobs) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "expected"), [(10, [4, 5, 6]), (1, [1])])
def test_a_profile_traces_some_steps_and_changes_nothing(tiny, steps, expected):
    config = tiny({"train.steps": steps})
    assert raytrainer.main(["train", config_file(config), "--profile"]) == 0
    names = [span["name"] for span in traced(config.run.dir)]
    assert [int(name[5:]) for name in names if name.startswith("step ")] == expected
    assert names.count("aten::_fused_adamw_") >= len(expected)
    assert_same_run(config.run.dir, raytrainer.train(tiny({"train.steps": steps}, "plain")).dir)
    raytrainer.resume(config.run.dir, {"train.steps": 20})
    assert len(events(config.run.dir, "profile")) == 1


@pytest.mark.slow
def test_gradients_leave_during_the_last_backward_pass_and_in_no_other(tiny):
    keys = {"model.width": 192, "model.layers": 2, "optim.name": "adamw", "eval.windows": 2}
    spec = spec_of(tiny(keys | {"train": {"steps": 5, "micro_batch_size": 2, "profile": True}}))
    assert on_gloo(train_in, 2, spec) == [0, 0]
    spans = traced(spec.folder.path)
    step = next(span for span in spans if span["name"] == "step 4")
    marks = {"c10d::allreduce_": "x", "aten::embedding_backward": "|"}  # a backward pass ends with the latter
    order = [marks.get(span["name"], "") for span in spans if 0 <= span["ts"] - step["ts"] <= step["dur"]]
    first_pass, last_pass, _ = "".join(order).split("|")
    assert not first_pass
    assert last_pass
