"""The grammar of a reply and its parser, on the chat templates of real models."""

import json

import jsonschema
import pytest

from raytrainer.errors import RunFailed, UserError
from raytrainer.generation.grammar import GrammarCompiler
from raytrainer.generation.model import Model
from raytrainer.generation.reply import CallSyntax, ReplyFormat, ReplyParser, reply_token_bytes
from raytrainer.generation.sampling import Sampler
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer
from tests.chats import TEMPLATES, both_tokenizers
from tests.generation.models import tiny_stored

HERMES, LLAMA = CallSyntax(True, "arguments", True, True), CallSyntax(False, "parameters", True, True)
CITY = {"$defs": {"name": {"type": "string"}}, "properties": {"city": {"$ref": "#/$defs/name"}}}
FUNCTIONS = [{"name": "rain", "parameters": {**CITY, "required": ["city"]}}, {"name": "time.now"}]
NAMED = {"$defs": {"name": {"enum": ["Bo", "<tool_call>"]}}, "properties": {"name": {"$ref": "#/$defs/name"}}}
ARGUMENTS = r'{"city": "Köln \"}\\</tool_call>"}'
TAGGED = f'<tool_call>\n{{"name": "rain", "arguments": {ARGUMENTS}}}\n</tool_call>'
BARE = f'{{"name": "rain", "parameters": {ARGUMENTS}}}'
CALL = ("rain", ARGUMENTS)


def form(syntax=HERMES, **fields):
    return ReplyFormat(**{"reasoning": "possible", "functions": FUNCTIONS, "syntax": syntax, **fields})


def parsed(form, pieces):
    parser, reasoning, content, calls = ReplyParser(form), "", "", []
    for delta in [*map(parser.feed, pieces), parser.feed("", is_last=True)]:
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            calls += [[call.name, ""]] if call.name else []
            calls[call.index][1] += call.arguments
    return reasoning, content, list(map(tuple, calls))


def allows(form, text):
    tokenizer = ByteTokenizer()
    matcher = GrammarCompiler(tokenizer, tokenizer.token_bytes).compile(form.grammar())
    for byte in text.encode():
        matcher.accept(byte)
    return matcher.is_complete


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (form(), " a < b <tool> \n", ("", " a < b <tool> \n", [])),
        (form(), "<thin", ("", "<thin", [])),
        (form(), "", ("", "", [])),
        (form(), TAGGED, ("", "", [CALL])),
        (form(), f"I will look.\n\n{TAGGED}\n{TAGGED}\n", ("", "I will look.", [CALL, CALL])),
        (
            form(),
            '<tool_call>{"name":"time.now","arguments":{"a":{}}}</tool_call>',
            ("", "", [("time.now", '{"a":{}}')]),
        ),
        (form(), f"<think>\nA <tool_call>?\n</think>\n\n{TAGGED}", ("A <tool_call>?", "", [CALL])),
        (form(reasoning="begun"), "Hm.\n</think>\n\nNo <think>.", ("Hm.", "No <think>.", [])),
        (form(must_call=True, end_text="END"), f"<think>Hm.</think>{TAGGED}END", ("Hm.", "", [CALL])),
        (form(schema=NAMED), '{"name": "<tool_call>"}', ("", '{"name": "<tool_call>"}', [])),
        (form(schema=NAMED), TAGGED, ("", "", [CALL])),
        (
            form(functions=[], schema=NAMED),
            '<think>Hm.</think>\n\n{"name": "Bo"}',
            ("Hm.", '{"name": "Bo"}', []),
        ),
        (form(LLAMA), BARE, ("", "", [CALL])),
        (form(LLAMA), f"<|python_tag|>{BARE}; {BARE}", ("", "", [CALL, CALL])),
        (form(LLAMA), '{"type": "function", ' + BARE[1:], ("", "", [CALL])),
        (form(LLAMA), '{"name": "rain", "age": 3}', ("", '{"name": "rain", "age": 3}', [])),
        (form(LLAMA), f"Write {BARE}", ("", f"Write {BARE}", [])),
        (form(LLAMA, must_call=True), BARE, ("", "", [CALL])),
        (form(LLAMA, schema=NAMED), '{"name": "Bo"}', ("", '{"name": "Bo"}', [])),
        (form(LLAMA, schema=NAMED, functions=[{**FUNCTIONS[0], "strict": True}]), BARE, ("", "", [CALL])),
    ],
)
def test_a_reply_is_allowed_and_has_the_same_parts_however_it_is_cut(form, text, parts):
    assert allows(form, text)
    for size in (1, 2, 7, 999):
        assert parsed(form, [text[at : at + size] for at in range(0, len(text), size)]) == parts


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (form(), TAGGED.replace("rain", "snow")),
        (form(), TAGGED[:-20]),
        (form(), "<tool_call>rain()</tool_call>"),
        (form(), "<think>never done"),
        (form(parallel=False), TAGGED * 2),
        (form(must_call=True), "No."),
        (form(must_call=True), TAGGED.replace("city", "town")),
        (form(must_call=True), '<tool_call>{"name": "time.now", "arguments": {"a": 1}}</tool_call>'),
        (form(functions=[{**FUNCTIONS[0], "strict": True}]), TAGGED.replace("city", "town")),
        (form(schema=NAMED), '{"name": "Al"}'),
        (form(schema=NAMED), "{" + " " * 99 + "}"),
        (form(LLAMA), BARE[:-1]),
        (form(LLAMA, must_call=True), "No."),
        (form(LLAMA, schema=NAMED), '{"name": "Al"}'),
    ],
)
def test_the_grammar_rules_out(form, text):
    assert not allows(form, text)


def test_a_reply_that_is_cut_short_keeps_what_it_has():
    assert parsed(form(), ["<think>Let me </thi"]) == ("Let me </thi", "", [])
    assert parsed(form(), [TAGGED[:50]]) == ("", "", [("rain", '{"city":')])


@pytest.mark.parametrize(
    ("name", "syntax"),
    [
        ("qwen2_5", HERMES),
        ("qwen3", HERMES),
        ("llama3_1", CallSyntax(False, "parameters", False, True)),
        ("llama3_2", CallSyntax(False, "parameters", False, True)),
        ("smollm2", CallSyntax(False, "arguments", False, False)),
    ],
)
def test_the_syntax_of_calls_is_found_from_the_template(name, syntax):
    tokenizer, _ = both_tokenizers((TEMPLATES / f"{name}.jinja").read_text())
    assert CallSyntax.of(ChatTemplate.of(tokenizer)) == syntax


def test_a_tag_that_is_a_special_token_is_spelled_and_forced_as_that_token():
    backend = both_tokenizers("<|im_end|>")[0].backend
    backend.add_special_tokens(["<tool_call>", "</tool_call>"])
    tokenizer = SubwordTokenizer({"tokenizer.json": backend.to_str().encode()})
    model = Model(tiny_stored(tokenizer=tokenizer))
    grammar = model.grammar(form(reasoning="none", functions=FUNCTIONS[1:], must_call=True, parallel=False))
    request = model.completion_request([1], 200, Sampler(), 0, (), grammar=grammar)
    assert parsed(form(), model.stream_request(request))[2][0][0] == "time.now"
    assert backend.token_to_id("<|im_end|>") not in request.generated
    assert reply_token_bytes(tokenizer)[backend.token_to_id("<tool_call>")] == b"<tool_call>"


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5, "format": "a label that means nothing"},
        "age": {"type": "integer", "minimum": 7, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "東"]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "tokenizer",
    [
        ByteTokenizer(),
        CharTokenizer([*map(chr, range(32, 127)), "東"]),
        SubwordTokenizer.train(['{"name": "東京", "age": 12, "pets": ["cat"]}'] * 2, 300),
    ],
    ids=lambda tokenizer: tokenizer.kind,
)
def test_an_untrained_model_writes_valid_json_which_no_stop_string_cuts(tokenizer):
    model = Model(tiny_stored(tokenizer=tokenizer, context=64, layers=1))
    texts = model.generate_many(list("abcdef"), json_schema=SCHEMA, max_tokens=600, seed=1, stop=['"', "}"])
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts)) > 1


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"$ref": "#/nothing"}, "/nothing"),
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "string", "pattern": "(?=a)"}, "look-ahead"),
        ({"const": float("nan")}, "is not JSON"),
        ("object", "takes a JSON schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_reason(schema, message):
    with pytest.raises(UserError, match=f"^json_schema .*{message}"):
        ReplyFormat(schema=schema).grammar()


def test_a_vocabulary_that_lacks_a_character_of_the_json_says_so():
    with pytest.raises(UserError, match="cannot write"):
        Model(tiny_stored(tokenizer=CharTokenizer("abc"))).generate(json_schema={"type": "object"})
    with pytest.raises(RunFailed, match="no token"):
        Model(tiny_stored(tokenizer=CharTokenizer('"abc'))).generate(json_schema={"const": "ad"})


def test_a_first_call_that_is_cut_before_its_arguments_stays_text():
    assert parsed(form(), TAGGED[:34]) == ("", TAGGED[:34], [])
    assert parsed(form(), TAGGED + TAGGED[:34]) == ("", "", [CALL])
