"""Chatting with a stored model, and scoring text with it, against transformers."""

import io
import json

import pytest
import torch
import transformers

import raytrainer
from raytrainer.convert.hf import write_hf
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.convert.support import tiny_bpe, tiny_stored
from tests.generation.models import write_tiny

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CHAT = [{"role": "system", "content": "It was"}, {"role": "user", "content": "the best of times"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
GREEDY_FLAGS = ["--temperature", "0", "--max-tokens", "12", "--device", "cpu"]


def chat_tokenizer():
    backend = tiny_bpe().backend
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return SubwordTokenizer({"tokenizer.json": backend.to_str().encode()}).with_chat_template(TEMPLATE)


def write_chat_model(folder, tokenizer):
    keys = {"context": 160, "token_shift": False, "qk_norm": False, "mlp": "swiglu"}
    write_hf(tiny_stored(tokenizer, **keys), Folder.at(folder))
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), chat_tokenizer())


@pytest.fixture(scope="module")
def model(folder):
    return raytrainer.load(folder, "cpu")


@pytest.fixture(scope="module")
def theirs(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder), transformers.AutoTokenizer.from_pretrained(folder)


def their_answer(network, tokenizer, messages):
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return network.generate(**given, do_sample=False, max_new_tokens=12)[0, given["input_ids"].shape[1] :]


def their_logprobs(network, ids):
    logits = network(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def test_the_answer_is_that_of_transformers(model, theirs):
    expected = theirs[1].decode(their_answer(*theirs, CHAT), skip_special_tokens=True)
    assert model.chat(CHAT, **GREEDY) == "".join(model.stream_chat(CHAT, **GREEDY)) == expected != ""
    assert model.chat(CHAT[1]["content"], **GREEDY) == model.chat(CHAT[1:], **GREEDY) != expected


def test_generation_ends_at_any_listed_id_and_an_export_keeps_the_list(theirs, tmp_path):
    answer = their_answer(*theirs, CHAT).tolist()
    cut = next(at for at in range(2, 12) if answer[at] not in answer[:at])
    source = write_chat_model(tmp_path / "source", chat_tokenizer())
    settings = {"eos_token_id": [0, answer[cut]], "repetition_penalty": 1.0}
    (tmp_path / "source/generation_config.json").write_text(json.dumps(settings))
    ours = raytrainer.export(source, tmp_path / "ours")
    again = raytrainer.export(ours, tmp_path / "again", "hf")
    for place in (source, ours, again):
        assert raytrainer.load(place, "cpu").chat(CHAT, **GREEDY) == theirs[1].decode(answer[:cut])
    assert settings.items() <= json.loads((tmp_path / "again/generation_config.json").read_text()).items()


@pytest.mark.parametrize("content", ["{", "[]", '{"eos_token_id": "</s>"}', '{"eos_token_id": [1, null]}'])
def test_a_broken_generation_config_is_named(tmp_path, content):
    write_chat_model(tmp_path, chat_tokenizer())
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(UserError, match=r"generation_config\.json"):
        raytrainer.load(tmp_path)


def test_the_logprobs_of_a_text_are_those_of_transformers(model, theirs):
    network, tokenizer = theirs
    scored = model.logprobs("It was the worst")
    expected = their_logprobs(network, [tokenizer.eos_token_id, *tokenizer.encode("It was the worst")])
    assert [token.logprob for token in scored] == pytest.approx(expected, abs=1e-4)
    assert "".join(token.token for token in scored) == "It was the worst"
    after = model.logprobs("It was", " the worst")
    expected = their_logprobs(network, tokenizer.encode("It was the worst"))[-len(after) :]
    assert [token.logprob for token in after] == pytest.approx(expected, abs=1e-4)
    assert "".join(token.token for token in after) == " the worst"


def test_the_logprobs_of_an_answer_run_to_the_end_of_its_turn(model, theirs):
    network, tokenizer = theirs
    whole = [*CHAT, {"role": "assistant", "content": "the worst"}]
    scored = model.logprobs(CHAT, "the worst")
    assert scored == model.logprobs(whole)
    assert "".join(token.token for token in scored) == "the worst<|end|>"
    expected = their_logprobs(network, tokenizer.apply_chat_template(whole)["input_ids"][:-1])
    assert [token.logprob for token in scored] == pytest.approx(expected[-len(scored) :], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("chat", [], "takes a list"),
        ("chat", ["Hello"], "takes a list"),
        ("chat", "\udcff", "UTF-8"),
        ("generate", CHAT, "chat takes messages"),
        ("logprobs", CHAT, "give a completion"),
        ("logprobs", "#" * 200, "shorten it"),
    ],
)
def test_bad_input_is_explained(model, method, argument, message):
    with pytest.raises(UserError, match=message):
        getattr(model, method)(argument)


def test_tools_reach_the_template_or_are_refused(model, tmp_path):
    tools = [{"type": "function", "function": {"name": "times"}}]
    with pytest.raises(UserError, match="no place for tools"):
        model.chat(CHAT, tools=tools)
    tokenizer = chat_tokenizer().with_chat_template("{{ tools[0].function.name }}" + TEMPLATE)
    request = raytrainer.load(write_chat_model(tmp_path, tokenizer)).chat_request(CHAT, tools)
    assert tokenizer.decode(request.tokens).startswith("timessystem")


def test_the_command_prints_one_answer(model, folder, capsys):
    flags = ["--system", CHAT[0]["content"], "--prompt", CHAT[1]["content"], *GREEDY_FLAGS]
    assert raytrainer.main(["chat", folder, *flags]) == 0
    assert capsys.readouterr().out == model.chat(CHAT, **GREEDY) + "\n"


def test_a_conversation_remembers_its_turns_until_it_is_cleared(model, folder, capsys, monkeypatch):
    typed = iter(["It\\", "was", "", "times", "/clear", "times", "/exit", "unread"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    assert raytrainer.main(["chat", folder, *GREEDY_FLAGS]) == 0
    first = model.chat("It\nwas", **GREEDY)
    turns = [("user", "It\nwas"), ("assistant", first), ("user", "times")]
    second = model.chat([{"role": role, "content": content} for role, content in turns], **GREEDY)
    alone = model.chat("times", **GREEDY)
    assert capsys.readouterr().out.endswith(f"\n{first}\n\n\n{second}\n\n\n{alone}\n\n") and second != alone


def test_a_conversation_that_outgrows_the_context_drops_its_oldest_turns(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the best of times\n" * 4))
    assert raytrainer.main(["chat", folder, *GREEDY_FLAGS]) == 0
    said = capsys.readouterr().err
    assert "oldest turns are dropped" in said and "reads only the last" not in said


def test_a_model_without_a_template_says_what_it_can_do(tmp_path, capsys):
    assert raytrainer.main(["chat", write_tiny(tmp_path), "--prompt", "Hello"]) == 2
    assert "no chat template; continue text with raytrainer sample" in capsys.readouterr().err


def test_the_repetition_penalty_and_the_bias_are_those_of_transformers(model, theirs):
    network, tokenizer = theirs
    given = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    first = their_answer(network, tokenizer, CHAT)[0].item()
    bias, options = {first: -100.0, 70: 0.3}, {"repetition_penalty": 1.7}
    ids = network.generate(
        **given,
        do_sample=False,
        max_new_tokens=40,
        sequence_bias=[[[i], x] for i, x in bias.items()],
        **options,
    )
    expected = model.tokenizer.decode(ids[0, given["input_ids"].shape[1] :].tolist())
    assert model.chat(CHAT, temperature=0, max_tokens=40, logit_bias=bias, **options) == expected
    assert model.chat(CHAT, temperature=0, max_tokens=40, logit_bias=bias) != expected


def test_a_raw_prompt_may_spell_special_tokens_and_a_message_may_not(model):
    rendered = model.chat_template.render(CHAT, add_generation_prompt=True)
    assert model.text_task.encode_prompt(rendered) == model.chat_template.encode(CHAT)
    end = model.tokenizer.backend.token_to_id("<|end|>")
    assert model.chat_request("<|end|>").tokens.count(end) == 1


def test_variables_reach_the_template_from_python_and_the_command(tmp_path, capsys, caplog):
    folder = write_chat_model(tmp_path, chat_tokenizer().with_chat_template(TEMPLATE + "{{ opening }}"))
    model, variables = raytrainer.load(folder), {"opening": "It was"}
    assert model.tokenizer.decode(model.chat_request("a", chat_template_kwargs=variables).tokens).endswith(
        "It was"
    )
    expected = model.chat("a", chat_template_kwargs=variables, presence_penalty=2, **GREEDY)
    flags = ["--chat-template-kwargs", json.dumps(variables), "--presence-penalty", "2", *GREEDY_FLAGS]
    assert raytrainer.main(["chat", folder, "--prompt", "a", *flags]) == 0
    assert capsys.readouterr().out == f"{expected}\n" != f"{model.chat('a', **GREEDY)}\n"
    with pytest.raises(UserError, match="cannot set 'messages'"):
        model.chat("a", chat_template_kwargs={"messages": []})
    model.chat_request("a", chat_template_kwargs={"openning": 1})
    assert "no variable 'openning'" in caplog.text
