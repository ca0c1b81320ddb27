import subprocess
import sys

import pytest
import torch

import raytrainer
from raytrainer.generation.model import Model
from raytrainer.tokenizers.text import CharTokenizer
from raytrainer.training.callbacks.samples import make_samples
from tests.generation.models import randomize, tiny_stored, tiny_task, write_tiny
from tests.serving.servers import chat_tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sample = {"max_tokens": 24, "top_k": 20, "top_k_start": 100}
    return raytrainer.load(write_tiny(tmp_path_factory.mktemp("model"), sample=sample))


def test_a_seed_decides_the_text(model):
    assert model.generate("a", seed=1) == model.generate("a", seed=1) != model.generate("a", seed=2)
    assert len({model.generate("a") for _ in range(4)}) > 1


def test_defaults_come_from_the_stored_config(model):
    spelled = {"max_tokens": 24, "temperature": 0.8, "top_k": 20, "top_k_start": 100}
    assert model.generate("a", seed=1) == model.generate("a", seed=1, **spelled)


def test_a_given_top_k_replaces_the_stored_schedule(model):
    assert model.generate("a", top_k=1) == model.generate("a", temperature=0)


def test_many_prompts_give_what_each_gives_alone(model):
    prompts = ["", "a", "a prompt that is longer than the context"]
    assert model.generate_many(prompts, seed=3) == [model.generate(prompt, seed=3) for prompt in prompts]
    assert model.generate_many([]) == []


def test_an_empty_prompt_starts_from_the_end_of_text_token(model):
    assert model.text_task.prompt([], 1).tokens == [model.tokenizer.end_of_text]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stop": ""}, "stop string"),
        ({"seed": -1}, "seed"),
        ({"prompt": "\udcff"}, "UTF-8"),
    ],
)
def test_bad_options_are_named(model, options, message):
    with pytest.raises(raytrainer.UserError, match=message):
        model.generate(**options)


@pytest.mark.parametrize(
    ("method", "keyword"),
    [("generate", "seconds"), ("stream", "every"), ("generate_many", "count"), ("generate_sound", "prompt")],
)
def test_a_keyword_that_would_do_nothing_is_refused(model, method, keyword):
    with pytest.raises(TypeError, match=keyword):
        getattr(model, method)("a", **{keyword: 1})


def test_generate_many_does_not_take_a_string_for_its_letters(model):
    with pytest.raises(raytrainer.UserError, match="list of prompts"):
        model.generate_many("abc")


def test_diverged_weights_are_an_error():
    stored = tiny_stored()
    stored.weights["norm.weight"][0] = torch.nan
    with pytest.raises(raytrainer.RunFailed, match="not finite"):
        Model(stored).generate()


def test_a_runs_samples_differ_from_each_other_and_repeat_by_seed():
    letters = CharTokenizer(map(chr, range(32, 500)))
    task = tiny_task(letters, sample={"count": 2, "prompt": "To be", "max_tokens": 9})
    live, state = randomize(task.build_model()), torch.get_rng_state()
    first, second = samples = make_samples(task, live, None, seed=1)
    assert first.text != second.text
    assert first.text.startswith("To be") and len(first.text) == 14
    assert samples == make_samples(task, live, None, seed=1) != make_samples(task, live, None, seed=2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_generation_imports_without_ray_pydantic_or_wandb():
    block = "import sys; sys.modules.update(ray=None, pydantic=None, wandb=None)"
    code = f"{block}; import raytrainer.generation.model, raytrainer.training.callbacks.samples"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_prompt_that_is_cut_says_how_much_is_read(caplog):
    Model(tiny_stored(context=16), "cpu").generate("a" * 20, max_tokens=1)
    assert "has 20 tokens and the context 16, so the model reads only the last 9" in caplog.text


@pytest.mark.parametrize("stop", [["x", 5], 5])
def test_a_stop_that_is_no_string_is_refused(stop):
    with pytest.raises(raytrainer.UserError, match="stop takes a string"):
        Model(tiny_stored(), "cpu").generate(stop=stop)


def test_an_end_token_beyond_the_vocabulary_does_not_break_a_schema():
    stored = tiny_stored(tokenizer=chat_tokenizer().with_stop_ids([9999]))
    assert Model(stored, "cpu").generate(json_schema={"enum": [7]}, seed=1).strip() == "7"
