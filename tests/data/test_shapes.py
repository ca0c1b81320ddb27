"""Every usual shape of tuning data gives the ids and the loss mask that TRL gives its own form of it."""

import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer import Config, UserError, prepare
from raytrainer.data.mixture import open_data
from raytrainer.data.prepare.chat import ResponseEncoder
from raytrainer.data.readers.columns import find_schema
from raytrainer.data.readers.examples import Chat, Preference, PromptCompletion
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.templates import with_template_of
from raytrainer.tokenizers.text import ByteTokenizer
from tests.chats import CALL, TEMPLATES, TOOLS, both_tokenizers, marked, turns
from tests.data.support import tokens, write
from tests.data.test_chat import examples, lines

SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = turns("Say 2.", "2", "Double it.", "4")
SHARE_GPT = [
    {"from": ("human", "gpt")[at % 2], "value": each["content"]} for at, each in enumerate(TWO_TURNS)
]
ASKS, ANSWERS = turns("Rain?", "A little.")
WITHOUT_ID = {key: CALL[key] for key in ("type", "function")}
WITH_TOOLS = {
    "messages": [
        ASKS,
        {"role": "assistant", "tool_calls": [WITHOUT_ID]},
        {"role": "tool", "content": "3 mm"},
        ANSWERS,
    ],
    "tools": TOOLS,
}
AS_TEXT = {"name": "rain", "arguments": json.dumps(CALL["function"]["arguments"])}
OPENAI_TOOLS = {
    "messages": [
        ASKS,
        {"role": "assistant", "content": None, "tool_calls": [CALL | {"function": AS_TEXT}]},
        {"role": "tool", "tool_call_id": CALL["id"], "content": "3 mm"},
        ANSWERS,
    ],
    "tools": TOOLS,
    "parallel_tool_calls": False,
}

SHAPES = {  # by name, a record and the same in TRL's form, if that is another
    "text": ({"text": "Plain words."}, None),
    "prompt and completion": ({"prompt": "Two and two make", "completion": " four."}, None),
    "messages": ({"messages": [SYSTEM, *turns("Line\r\nend ", " Hello\n", "Why?", "So")]}, None),
    "a last question": ({"messages": turns("Hi", "Hello", "Unanswered")}, None),
    "prompt and completion as messages": ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, None),
    "label true": ({"prompt": "a", "completion": "b", "label": True}, {"prompt": "a", "completion": "b"}),
    "tools": (WITH_TOOLS, None),
    "tools as JSON": (WITH_TOOLS | {"tools": json.dumps(TOOLS)}, WITH_TOOLS),
    "OpenAI tools": (OPENAI_TOOLS, WITH_TOOLS),
    "OpenAI functions": (
        {
            "messages": [
                ASKS,
                {"role": "assistant", "function_call": AS_TEXT},
                {"role": "function", "name": "rain", "content": "3 mm"},
                ANSWERS,
            ],
            "functions": [TOOLS[0]["function"]],
        },
        WITH_TOOLS,
    ),
    "OpenAI weight": (
        {"messages": [each | {"weight": at // 2} if at % 2 else each for at, each in enumerate(TWO_TURNS)]},
        {"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]},
    ),
    "OpenAI parts": (
        {
            "messages": [
                SYSTEM | {"role": "developer"},
                ASKS | {"content": [{"type": "text", "text": "Rain?"}]},
                ANSWERS,
            ]
        },
        {"messages": [SYSTEM, ASKS, ANSWERS]},
    ),
    "Alpaca": (
        {"instruction": "Double it.", "input": "2", "output": "4"},
        {"messages": turns("Double it.\n\n2", "4")},
    ),
    "Alpaca system and history": (
        {"system": "Be brief.", "history": [["Say 2.", "2"]], "instruction": "Double it.", "output": "4"},
        {"messages": [SYSTEM, *TWO_TURNS]},
    ),
    "ShareGPT system": (
        {"system": "Be brief.", "conversations": SHARE_GPT},
        {"messages": [SYSTEM, *TWO_TURNS]},
    ),
    "ShareGPT tools": (
        {
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "3 mm"},
                {"from": "gpt", "value": "A little."},
            ],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
        WITH_TOOLS,
    ),
    "reasoning": ({"messages": [ASKS, ANSWERS | {"reasoning_content": "Look out."}]}, None),
    "reasoning as thinking": ({"prompt": [ASKS], "completion": [ANSWERS | {"thinking": "Look out."}]}, None),
    "reasoning switched off": (
        {"prompt": [ASKS], "completion": [ANSWERS], "chat_template_kwargs": {"enable_thinking": False}},
        None,
    ),
}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """By template, the folder of our tokenizer, and transformers'."""
    pairs = {
        name: both_tokenizers((TEMPLATES / f"{name}.jinja").read_text())
        for name in ("qwen2_5", "qwen3", "smollm2")
    }
    return {
        name: (str(write(tmp_path_factory.mktemp(name), ours.files())), theirs)
        for name, (ours, theirs) in pairs.items()
    }


def by_trl(record, tokenizer, folder):
    from datasets import Dataset
    from transformers import GPT2Config, GPT2LMHeadModel
    from trl import SFTConfig, SFTTrainer

    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_layer=1, n_embd=8, n_head=1))
    settings = SFTConfig(
        folder, use_cpu=True, bf16=False, assistant_only_loss="messages" in record, report_to=[]
    )
    trainer = SFTTrainer(
        model, settings, train_dataset=Dataset.from_list([record]), processing_class=tokenizer
    )
    (row,) = trainer.train_dataset
    return row["input_ids"], [label != -100 for label in row["labels"]]


def by_us(file, tokenizer, **options):
    corpus = prepare(file, f"{file}-out", tokenizer=tokenizer, val_path=file, workers=0, **options)
    ids = tokens(corpus, "train")
    scored = (
        corpus.stream("train", "scored").read(np.array([0]), len(ids))[0]
        if corpus.has_stream("scored")
        else 1
    )
    return ids.tolist(), np.broadcast_to(scored, ids.shape).astype(bool).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_gives_the_ids_and_the_mask_of_trl(shape, tokenizers, tmp_path):
    (record, in_trl), (folder, theirs) = (
        SHAPES[shape],
        tokenizers["qwen3" if "reasoning" in shape else "qwen2_5"],
    )
    ours = by_us(write(tmp_path, {"a.jsonl": lines(record)}) / "a.jsonl", folder)
    expected = by_trl(in_trl or record, theirs, tmp_path)
    assert marked(theirs, *ours) == marked(theirs, *expected) and ours == expected


def test_parquet_and_a_table_give_what_json_gives(tokenizers, tmp_path):
    other = {
        "type": "function",
        "function": {"name": "sun", "parameters": {"properties": {"hour": {"type": "integer"}}}},
    }
    records = [
        OPENAI_TOOLS | {"system": None},
        {"messages": TWO_TURNS, "tools": [other], "system": "Be brief."},
    ]
    table = csv.writer(text := io.StringIO())
    table.writerow(["messages", "tools", "system"])
    table.writerows(
        [json.dumps(each["messages"]), json.dumps(each["tools"]), each["system"]] for each in records
    )
    write(tmp_path, {"a.jsonl": lines(*records), "a.csv": text.getvalue()})
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    folder, theirs = tokenizers["qwen2_5"]
    found = [
        marked(theirs, *by_us(tmp_path / f"a.{suffix}", folder)) for suffix in ("jsonl", "csv", "parquet")
    ]
    assert found == found[:1] * 3


def test_a_template_that_cannot_write_tool_calls_is_refused_unless_another_is_named(prepared, tokenizers):
    files, folder = {"a.jsonl": lines(OPENAI_TOOLS, {"messages": TWO_TURNS})}, tokenizers["smollm2"][0]
    with pytest.raises(UserError, match=r"template cannot write tool calls.*data\.chat_template"):
        prepared(files, tokenizer=folder)
    assert "<tool_call>" in "".join(
        examples(prepared(files, tokenizer=folder, chat_template=TEMPLATES / "qwen2_5.jinja"))
    )


def test_without_a_template_tools_and_reasoning_are_written_as_the_carried_template_writes_them():
    chat = Chat([*WITH_TOOLS["messages"][:-1], ANSWERS | {"thinking": "Hm."}], {"tools": TOOLS})
    ids, _ = ResponseEncoder(ByteTokenizer()).encode(chat)
    carried = ChatTemplate.of(
        with_template_of(ByteTokenizer(), ByteTokenizer(), "the data", may_differ=False)
    )
    assert carried.tokenize(text := carried.render(chat.messages, tools=TOOLS))[0].tolist() == ids.tolist()
    assert all(part in text for part in ("Its name.", "Köln", "3 mm", "<think>Hm.</think>"))


YES, NO = ({"role": "assistant", "content": word} for word in ("Yes", "No"))
PAIR = Preference(Chat([ASKS, YES], {}, 1), Chat([ASKS, NO], {}, 1))
PLAIN_PAIR = Preference(PromptCompletion("Rain?", " Yes"), PromptCompletion("Rain?", " No"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Rain?", "chosen": " Yes", "rejected": " No"}, PLAIN_PAIR),
        ({"chosen": "Rain? Yes", "rejected": "Rain? No"}, PLAIN_PAIR),
        ({"prompt": [ASKS], "chosen": [YES], "rejected": [NO]}, PAIR),
        ({"chosen": [ASKS, YES], "rejected": [ASKS, NO]}, PAIR),
        ({"prompt": "Rain?", "chosen": [ASKS, YES], "rejected": [ASKS, NO], "messages": [ASKS, YES]}, PAIR),
        ({"instruction": "Rain?", "input": "", "output": "Maybe", "chosen": "Yes", "rejected": "No"}, PAIR),
        (
            {
                "conversations": [{"from": "human", "value": "Rain?"}],
                "chosen": {"from": "gpt", "value": "Yes"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            PAIR,
        ),
        (
            {
                "input": {"messages": [ASKS], "tools": []},
                "preferred_output": [YES],
                "non_preferred_output": [NO],
            },
            PAIR,
        ),
    ],
)
def test_a_preference_is_read_as_a_pair(record, expected):
    assert find_schema("a.jsonl", [record], None, guess=True).read(record)[0] == expected


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"prompt": "a", "completions": ["b", "c"], "labels": [True, False]}, "process reward model"),
        ({"prompt": [ASKS]}, "prompts without answers"),
        ({"messages": [ASKS], "reference_answer": "b"}, "only chats with no answer"),
        ({"prompt": "a", "completion": "b", "label": False}, "only records with the label false .*KTO"),
        ({"messages": [ASKS, YES | {"weight": 0.5}]}, "line 1: a message's weight is 0.5"),
        (
            {"messages": [ASKS | {"content": [{"type": "image_url"}]}, YES]},
            "line 1: .* part that is not text",
        ),
        (
            {"messages": [ASKS, {"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]},
            "not valid JSON",
        ),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "line 1: history is not a list of"),
    ],
)
def test_what_cannot_be_learned_from_is_refused_with_the_reason(prepared, record, said):
    with pytest.raises(UserError, match=said):
        prepared({"a.jsonl": lines(record, record)})


def test_a_bad_answer_is_skipped_and_counted(prepared):
    labelled = zip("abcd", (True, False, True, "false"), strict=True)
    corpus = prepared(
        {"a.jsonl": lines(*({"prompt": "?", "completion": text, "label": label} for text, label in labelled))}
    )
    assert examples(corpus) == ["?[a$]", "?[c$]"]
    assert "skipped records with the label false (bad answers, meant for KTO): 2" in corpus.describe()


def test_every_field_that_is_left_unused_is_named(prepared, tokenizers):
    def unused(records, **options):
        return prepared({"a.jsonl": lines(*records)}, **options).manifest["summary"].get("unused fields")

    chats = [{"id": number, "system": "s", "messages": turns(str(number), "a")} for number in range(101)]
    chats[-1] |= {"late": 1, "tools": TOOLS, "messages": [ASKS, YES | {"thinking": "Hm.", "weight": 1}]}
    assert unused(chats, tokenizer=tokenizers["smollm2"][0]) == "id, late, tools, messages.thinking"
    assert unused(chats, tokenizer=tokenizers["qwen3"][0]) == "id, late"
    nested = [{"meta": {"body": text, "title": "t"}, "system": "s"} for text in "ab"]
    assert unused(nested, column="meta.body") == "meta.title, system"
    assert unused([{"instruction": text, "input": "", "output": "o"} for text in "ab"]) is None


@pytest.mark.parametrize("name", [None, "smollm2"])
def test_a_spelled_special_token_stays_text_with_a_warning_unless_it_is_asked_for(
    name, tokenizers, tmp_path, caplog
):
    folder, text = name and tokenizers[name][0], "One.<|endoftext|>Two.<|endoftext|>"
    write(tmp_path, {"a.txt": text, "b.txt": text, "c.jsonl": lines({"prompt": text, "completion": text})})
    assert by_us(tmp_path / "a.txt", folder)[0] == [*text.encode(), 256]
    assert (
        "a.txt spells the special token <|endoftext|>" in caplog.text and "data.special_tokens" in caplog.text
    )
    caplog.clear()
    ids = [*b"One.", 256, *b"Two.", 256]
    assert by_us(tmp_path / "b.txt", folder, special_tokens=True)[0] == ids
    assert by_us(tmp_path / "c.jsonl", folder, special_tokens=True) == (ids * 2, [False] * 10 + [True] * 10)
    assert "spells" not in caplog.text


def test_reader_version_1_gives_the_tokens_of_the_first_release(tokenizers, tmp_path):
    chat = {"system": "Dropped.", "messages": [ASKS, NO | {"weight": 0}, ASKS]}
    files = {
        "train.jsonl": lines(chat),
        "test.jsonl": lines({"prompt": "a", "completion": "b", "label": False}),
    }
    data = {"path": write(tmp_path, files), "tokenizer": tokenizers["smollm2"][0], "reader_version": 1}
    plan = open_data(Config().with_values({"data": data}).data)
    completion, conversation = examples(plan.build(plan.cache))
    assert completion == "a[b$]"
    assert "Dropped" not in conversation and conversation.endswith("Rain?\nassistant\n[No$]")
