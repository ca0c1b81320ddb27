import json

import numpy as np
import pytest

from raytrainer import UserError, train
from raytrainer.data.prepare.chat import ResponseEncoder
from raytrainer.data.readers.examples import Chat, PromptCompletion
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.convert.support import cached_model
from tests.data.support import tokens, write
from tests.serving.servers import serving

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello"),
    ("user", "Why?"),
    ("assistant", "So"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
SHARE_GPT = {"user": "human", "assistant": "gpt", "system": "system"}
CLOSED = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def marked(tokenizer, ids, scored):
    """The text, with brackets around what is scored, and $ for the end of text."""
    edges = np.diff(scored, prepend=0, append=0)
    pieces = [b"$" if token == tokenizer.end_of_text else tokenizer.token_bytes[token] for token in ids]
    return b"".join(
        [b"", b"[", b"]"][e] + piece for e, piece in zip(edges, [*pieces, b""], strict=True)
    ).decode()


def examples(corpus):
    found = []
    for split in ("train", "val"):
        stream, starts = corpus.stream(split, "scored"), corpus.stream(split).document_starts()[1:]
        scored = stream.read(np.array([0]), len(stream))[0]
        pairs = zip(np.split(tokens(corpus, split), starts), np.split(scored, starts), strict=True)
        found += [marked(corpus.tokenizer(), *pair) for pair in pairs]
    return sorted(found)


def templated(template):
    plain = SubwordTokenizer.train([" ".join(map(": ".join, TURNS))] * 2, 300)
    return SubwordTokenizer(plain.files() | {"chat_template.jinja": template.encode()})


CHAT = "System: Be brief.\nUser: Hi\nAssistant:[ Hello$]User: Why?\nAssistant:[ So$]"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "2+2=", "completion": "4", "text": "2+2=4"}, "2+2=[4$]"),
        ({"instruction": "Add", "input": "2, 2", "output": "4"}, "User: Add\n\n2, 2\nAssistant:[ 4$]"),
        ({"instruction": "Count", "input": "", "output": "1"}, "User: Count\nAssistant:[ 1$]"),
        ({"Question": "Why?", "Answer": "So"}, "User: Why?\nAssistant:[ So$]"),
        ({"messages": [*MESSAGES, {"role": "user", "content": "Unanswered"}]}, CHAT),
        ({"conversations": [{"from": SHARE_GPT[role], "value": text} for role, text in TURNS]}, CHAT),
        ({"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}, CHAT.replace("[ Hello$]", " Hello$")),
        ({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]}, CHAT),
    ],
)
def test_only_responses_are_scored_and_plain_text_wholly(prepared, record, expected):
    corpus = prepared({"a.jsonl": lines(record), "b.jsonl": lines({"text": "plain"})}, tokenizer="char")
    assert examples(corpus) == sorted([expected, "[plain$]"])


def test_two_columns_of_a_table_make_a_pair_and_one_makes_plain_text(prepared):
    table = {"a.csv": "en,fr\ncat,chat\ndog,chien\n"}
    assert examples(prepared(table, column="en,fr"))[0] == "User: cat\nAssistant:[ chat$]"
    assert list(prepared(table, column="fr").shards("train")[0].lengths) == ["tokens"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CLOSED, "system: Be brief.$\nuser: Hi$\nassistant:[ Hello$\n]user: Why?$\nassistant:[ So$\n]"),
        (
            CLOSED.replace("<|endoftext|>", ""),
            "system: Be brief.\nuser: Hi\nassistant:[ Hello\n]user: Why?\nassistant:[ So\n]",
        ),
    ],
)
def test_a_chat_follows_the_template_and_begins_as_a_served_prompt(template, expected):
    tokenizer = templated(template)
    ids, scored = ResponseEncoder(tokenizer).encode(Chat(MESSAGES))
    assert marked(tokenizer, ids, scored) == expected
    assert ids[: scored.argmax()].tolist() == ChatTemplate.of(tokenizer).encode(MESSAGES[:2])


@pytest.mark.slow
def test_a_real_template_gives_the_ids_that_transformers_gives():
    from transformers import AutoTokenizer

    folder = cached_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = SubwordTokenizer.fetch(folder)
    ids, scored = ResponseEncoder(tokenizer).encode(Chat(MESSAGES))
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES)["input_ids"]
    assert ids.tolist() == theirs
    assert marked(tokenizer, ids, scored).endswith("assistant\n[Hello$\n]user\nWhy?$\nassistant\n[So$\n]")


def test_text_that_spells_a_special_token_stays_text(prepared, tmp_path):
    spelled = "a <|endoftext|> b"
    chat = [{"role": "user", "content": spelled}, {"role": "assistant", "content": spelled}]
    files = {
        "a.jsonl": lines({"messages": chat}),
        "b.jsonl": lines({"prompt": spelled, "completion": spelled}),
    }
    corpus = prepared(
        files | {"c.txt": spelled}, tokenizer=str(write(tmp_path / "t", templated(CLOSED).files()))
    )
    assert examples(corpus) == [
        f"[{spelled}$]",
        f"{spelled}[{spelled}$]",
        f"user: {spelled}$\nassistant:[ {spelled}$\n]",
    ]


def test_a_token_that_spans_a_prompt_and_its_completion_is_scored():
    tokenizer = templated(CLOSED)
    assert len(tokenizer.encode(" Hello")) == 1
    assert (
        marked(tokenizer, *ResponseEncoder(tokenizer).encode(PromptCompletion("So Hel", "lo")))
        == "So[ Hello$]"
    )


def test_another_template_is_other_data(prepared, tmp_path):
    chats = {"a.jsonl": lines({"messages": MESSAGES}, {"messages": MESSAGES[:3]})}
    folders = [write(tmp_path / name, templated(name + CLOSED).files()) for name in "ab"]
    one, other = (prepared(chats, tokenizer=str(folder)) for folder in folders)
    assert one.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        (
            [{"role": "user", "content": "a"}, {"role": "asistant", "content": "b"}],
            "line 2: the role 'asistant'",
        ),
        ([{"content": "a"}], "line 2: a message has no role"),
        (MESSAGES, "line 2: the model's chat template refuses these messages .no system"),
        (MESSAGES[1:3], "holds one example"),
    ],
)
def test_a_bad_chat_is_named(prepared, tmp_path, messages, said):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CLOSED
    with pytest.raises(UserError, match=said):
        prepared(
            {"a.jsonl": lines({"messages": MESSAGES[1:3]}, {"messages": messages})},
            tokenizer=str(write(tmp_path / "t", templated(strict).files())),
        )


@pytest.mark.slow
def test_a_model_tuned_on_chats_answers_them_when_served(tmp_path, tiny):
    chats = [
        [{"role": "user", "content": f"{number} {question}"}, {"role": "assistant", "content": answer}]
        for number in range(40)
        for question, answer in {"Hi": "Hello", "Why?": "So brief"}.items()
    ]
    write(tmp_path, {"a.jsonl": lines(*({"messages": chat} for chat in chats))})
    data = {
        "path": str(tmp_path / "a.jsonl"),
        "tokenizer": str(write(tmp_path / "t", templated(CLOSED).files())),
    }
    run = train(tiny({"data": data, "train.steps": 120, "model.context": 32, "log.every": 60}))
    with serving(run.dir) as server:
        for question, answer in chats[:2]:
            reply = server.openai.chat.completions.create(model="tiny", messages=[question], temperature=0)
            assert reply.choices[0].message.content == answer["content"]
            assert reply.choices[0].finish_reason == "stop"


def test_a_chat_that_the_template_refuses_counts_as_a_bad_record(prepared, tmp_path):
    template = "{{ raise_exception('no') if messages[0].content == 'bad' }}" + CLOSED
    write(tmp_path / "tokenizer", templated(template).files())
    questions = ["bad", *map(str, range(40))]
    files = {"a.jsonl": lines(*({"question": question, "answer": "So"} for question in questions))}
    corpus = prepared(files, tokenizer=str(tmp_path / "tokenizer"), max_bad_records=1)
    assert len(examples(corpus)) == 40
    assert b"a.jsonl, line 1: " in corpus.folder.read("bad_records.txt")
    with pytest.raises(UserError, match=r"line 1: .*max_bad_records"):
        prepared(files, tokenizer=str(tmp_path / "tokenizer"))
