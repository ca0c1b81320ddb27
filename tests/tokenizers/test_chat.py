"""Our text and loss mask beside transformers', over the real templates that TRL ships."""

import contextlib
import json
import re

import jinja2
import pytest

from raytrainer.data.prepare.chat import ResponseEncoder
from raytrainer.data.readers.examples import Chat
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.chats import CALL, TEMPLATES, TOOLS, both_tokenizers, marked, turns

CHATS = {
    "one turn": (turns("Hi", "Hello"), None),
    "system": (
        [{"role": "system", "content": "Be brief."}, *turns(" Hi\n", "Hello ", "Why?", "So.\n")],
        None,
    ),
    "long": (turns(*["Hello"] * 22), None),
    "reasoning": (
        [
            each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each
            for each in turns("a", "b", "c", "d")
        ],
        None,
    ),
    "tools": (
        [
            *turns("Rain?"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "name": "rain", "tool_call_id": "abcdefghi", "content": "3 mm"},
            *turns("", "A little.", "Thanks", "Welcome")[1:],
        ],
        TOOLS,
    ),
}


FAMILIES = ["cohere2", "deepseekv3", "gemma3", "glm4moe", "gptoss", "llama3_1", "mistral_v3", "olmo3_think"]
FAMILIES += ["phi3", "qwen2_5", "qwen3", "smollm2"]


def rendered_by(theirs, **options):
    """The chats that the template takes, with what transformers makes of each."""
    for messages, tools in CHATS.values():
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            encoded = theirs.apply_chat_template(messages, tools=tools, **options)
            if not tools or "Köln" in theirs.decode(encoded["input_ids"]):
                yield Chat(messages, {"tools": tools} if tools else {}), encoded


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_gives_the_ids_of_transformers_and_only_answers_are_scored(family):
    ours, theirs = both_tokenizers((TEMPLATES / f"{family}.jinja").read_text())
    encoder, template, cases = ResponseEncoder(ours), ChatTemplate.of(ours), list(rendered_by(theirs))
    assert len(cases) >= 3
    for chat, encoded in cases:
        ids, scored = encoder.encode(chat)
        assert ids.tolist() == encoded["input_ids"]
        prompt = theirs.apply_chat_template(chat.messages[:-1], add_generation_prompt=True, **chat.variables)
        assert template.encode(chat.messages[:-1], **chat.variables) == prompt["input_ids"]
        learned = marked(theirs, ids, scored).split("¦")[1::2]
        answers = [each["content"] or "Köln" for each in chat.messages if each["role"] == "assistant"]
        assert all(answer.strip() in text for answer, text in zip(answers, learned, strict=True))
        assert not re.search("Hi|Why|brief|Rain|3 mm|Thanks", "".join(learned))


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("glm4moe", "qwen3")])
def test_the_mask_is_that_of_the_generation_tags_also_without_them(family):
    tagged = (TEMPLATES / f"{family}_training.jinja").read_text()
    ours, theirs = both_tokenizers(tagged)
    untagged = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", tagged)
    encoders = [ResponseEncoder(ours), ResponseEncoder(ours.with_chat_template(untagged))]
    assert [encoder.template.marks_generation for encoder in encoders] == [True, False]
    for chat, encoded in rendered_by(theirs, return_assistant_tokens_mask=True):
        expected = marked(theirs, encoded["input_ids"], encoded["assistant_masks"])
        assert [marked(theirs, *encoder.encode(chat)) for encoder in encoders] == [expected] * 2


def test_a_long_conversation_is_rendered_in_linear_time(monkeypatch):
    ours, _ = both_tokenizers((TEMPLATES / "smollm2.jinja").read_text())
    render, counts = ChatTemplate.render, []

    def counted(self, messages, *arguments, **variables):
        counts.append(len(messages))
        return render(self, messages, *arguments, **variables)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    ResponseEncoder(ours).encode(Chat(turns(*["Hello"] * 1000)))
    assert sum(counts) < 4000


def test_a_model_with_a_template_for_tools_uses_it_for_them():
    ours, theirs = both_tokenizers("")
    theirs.chat_template = {
        "default": "{{ bos_token }}plain",
        "tool_use": "{{ tools[0] | tojson(indent=1) }}",
    }
    listed = [{"name": name, "template": source} for name, source in theirs.chat_template.items()]
    settings = json.dumps(ours.settings | {"chat_template": listed}).encode()
    files = {"tokenizer.json": ours.files()["tokenizer.json"], "tokenizer_config.json": settings}
    for tools in (None, TOOLS):
        text = ChatTemplate.of(SubwordTokenizer(files)).render(turns("Hi"), tools=tools)
        assert text == theirs.apply_chat_template(turns("Hi"), tools=tools, tokenize=False)
