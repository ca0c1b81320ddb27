"""A run carries the chat template that it was trained with, and a rotary model its own length."""

import json

import pytest
import transformers
from fastapi.testclient import TestClient

import raytrainer
from raytrainer.convert.hf import write_hf
from raytrainer.data.prepare.chat import ResponseEncoder
from raytrainer.data.readers.examples import Chat
from raytrainer.errors import UserError
from raytrainer.serving.app import create_app
from raytrainer.serving.service import Service
from raytrainer.serving.settings import ServeSettings
from raytrainer.storage import Folder
from tests.convert.support import tiny_bpe, tiny_stored
from tests.generation.test_chat import TEMPLATE, chat_tokenizer, write_chat_model

ASK = [{"role": "user", "content": "Hi 3"}]
SMALL = {"run.workers": 0, "model.context": 64, "sample.count": 0, "train.batch_size": 2}
LEARNED = {"train.steps": 40, "model": {"layers": 1, "width": 32}}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    turns = ([("user", f"Hi {number}"), ("assistant", "Yes.")] for number in range(40))
    chats = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns)
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    (tmp_path / "mine.jinja").write_text(TEMPLATE)


def train(values, preset="quickstart"):
    given = SMALL | {"data.path": "chats.jsonl", "run.dir": "run", "train.steps": 2}
    return raytrainer.train(raytrainer.load_config(preset, given | values)).dir


def served(model):
    return TestClient(create_app(Service(ServeSettings(model, device="cpu"))))


def answer_over_http(model):
    with served(model) as client:
        reply = client.post("/v1/chat/completions", json={"messages": ASK, "temperature": 0}).json()
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_a_model_without_a_template_chats_in_the_form_that_it_learned(tokenizer):
    stock = {"model.token_shift": False, "model.mlp": "swiglu"}
    run = train(LEARNED | stock | {"data.tokenizer": tokenizer, "data.vocab_size": 270})
    model = raytrainer.load(run, "cpu")
    assert model.chat(ASK, temperature=0) == "Yes." and answer_over_http(run) == ("Yes.", "stop")

    export = raytrainer.export(run, "export", "hf")
    assert raytrainer.load(export, "cpu").chat(ASK, temperature=0) == "Yes."
    theirs = transformers.AutoTokenizer.from_pretrained(export)
    chat = [*ASK, {"role": "assistant", "content": "Yes."}] * 2
    trained_on = ResponseEncoder(model.tokenizer).encode(Chat(chat))[0].tolist()
    assert theirs.apply_chat_template(chat)["input_ids"] == trained_on
    written = transformers.pipeline("text-generation", export, device="cpu")(ASK, do_sample=False)
    assert written[0]["generated_text"][-1]["content"].strip() == "Yes."
    assert raytrainer.resume(run, {"train.steps": 41}).step == 41  # the template made it no other data


def test_a_model_that_saw_no_chat_gets_no_template(text_file):
    assert raytrainer.load(train({"data.path": text_file})).tokenizer.chat_template is None


@pytest.mark.slow
def test_an_answer_ends_where_the_template_ends_it_though_that_is_no_token(caplog, tmp_path):
    run = train(LEARNED | {"data.chat_template": "mine.jinja"})
    assert "'<|end|>', which is not a special token" in caplog.text
    (tmp_path / "mine.jinja").unlink()
    assert raytrainer.load(run, "cpu").chat(ASK, temperature=0) == "Yes."
    assert answer_over_http(run) == ("Yes.", "stop")
    assert raytrainer.resume(run, {"train.steps": 41}).step == 41


@pytest.mark.slow
@pytest.mark.parametrize("named", ["mine.jinja", "instruct", "instruct/tokenizer_config.json"])
def test_the_template_of_a_file_or_another_model_is_trained_with_and_exported(named, tmp_path):
    write_chat_model(tmp_path / "instruct", chat_tokenizer())
    write_chat_model(tmp_path / "base", chat_tokenizer().with_chat_template("{{ 'another' }}"))
    export = raytrainer.export(train({"init.model": "base", "data.chat_template": named}), "export", "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(export)
    assert theirs.chat_template == TEMPLATE
    ends = transformers.GenerationConfig.from_pretrained(export).eos_token_id
    assert theirs.convert_ids_to_tokens(ends) == ["<|endoftext|>", "<|end|>"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "no chat template"),
        (b"{% if %}", "line 1"),
        (b"Hello", "does not write the messages"),
        (b"\xff\xfe{", "UTF-8"),
    ],
)
def test_a_bad_template_is_explained(content, message, tmp_path):
    if content is not None:
        (tmp_path / "bad.jinja").write_bytes(content)
    with pytest.raises(UserError, match=rf"data\.chat_template bad\.jinja: .*{message}"):
        train({"data.chat_template": "bad.jinja"})


def test_prepared_chats_bring_their_template_and_take_no_other(tmp_path):
    raytrainer.prepare("chats.jsonl", "prepared", chat_template="mine.jinja", workers=0)
    assert raytrainer.load(train({"data.path": "prepared"})).tokenizer.chat_template == TEMPLATE
    (tmp_path / "other.jinja").write_text(TEMPLATE.replace("start", "begin"))
    with pytest.raises(UserError, match="prepared with another chat template"):
        train({"data.path": "prepared", "data.chat_template": "other.jinja", "run.dir": "other"})


@pytest.mark.slow
def test_the_ids_that_end_generation_come_from_the_model_and_not_from_cached_data(tmp_path):
    for name, ends in {"first": [], "second": [7]}.items():
        write_chat_model(tmp_path / name, chat_tokenizer().with_stop_ids(ends))
        run = train({"init.model": name, "run.dir": f"{name}-run"})
        assert raytrainer.load(run).tokenizer.stop_ids == (0, *ends)


def test_the_samples_of_a_run_on_chats_answer_held_out_questions(tmp_path):
    train(LEARNED | {"sample.count": 1, "sample.temperature": 0})
    (sample,) = (tmp_path / "run/samples").iterdir()
    assert sample.read_text().startswith("User: Hi ") and sample.read_text().endswith("\nAssistant: Yes.")


@pytest.mark.slow
def test_a_rotary_model_keeps_its_own_length(tmp_path):
    write_chat_model(tmp_path / "base", chat_tokenizer())
    run = train({"init.model": "base"}, "finetune")
    ours, theirs = raytrainer.export(run, "ours"), raytrainer.export(run, "theirs", "hf")
    assert [raytrainer.load(place).context for place in (run, ours, theirs)] == [160] * 3
    assert transformers.AutoConfig.from_pretrained(theirs).max_position_embeddings == 160
    assert transformers.AutoTokenizer.from_pretrained(theirs).model_max_length == 160
    with served(run) as client:
        assert client.get("/v1/models").json()["data"][0]["limits"]["context"] == 160
    again = train({"init.model": theirs, "run.dir": "again", "model.context": 48})
    assert raytrainer.load(again).context == 160
    shorter = train({"init.model": "base", "run.dir": "shorter", "model.max_context": 100})
    assert raytrainer.load(shorter).context == 100


def test_learned_positions_cannot_keep_their_length(tmp_path):
    write_hf(tiny_stored(tiny_bpe(), style="classic", context=96), Folder.at(tmp_path / "base"))
    assert raytrainer.load(train({"init.model": "base"})).context == 64
    with pytest.raises(UserError, match="rotary positions"):
        train({"init.model": "base", "run.dir": "other", "model.max_context": 96})
