import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase

from raytrainer.errors import UserError
from raytrainer.serving.protocol import ChatRequest, CompletionRequest
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.convert.support import cached_model
from tests.generation.models import write_tiny
from tests.serving.servers import chat_tokenizer, serving

MESSAGES = [{"role": "system", "content": "there"}, {"role": "user", "content": "hello"}]


def create(server, **options):
    return server.openai.chat.completions.create(
        **{"model": "tiny", "messages": MESSAGES, "seed": 1, **options}
    )


def test_chat_continues_the_rendered_template(server):
    ids = chat_tokenizer().encode_markup("system: there<|endoftext|>\nuser: hello<|endoftext|>\nassistant:")
    parts = [{"role": "developer", "content": [{"type": "text", "text": "there"}]}, MESSAGES[1]]
    for reply in (create(server, max_tokens=9), create(server, messages=parts, max_completion_tokens=9)):
        message = reply.choices[0].message
        assert (message.role, message.content) == (
            "assistant",
            server.text(prompt=ids.tolist(), seed=1, max_tokens=9),
        )
        assert (reply.object, reply.usage.prompt_tokens) == ("chat.completion", len(ids))


def test_fields_that_change_nothing_are_accepted_and_an_unknown_one_is_logged_once(server, caplog):
    turns = [MESSAGES[1], {"role": "assistant", "content": "there"}, MESSAGES[1]]
    expected = create(server, messages=turns, max_tokens=9).choices[0].message.content
    turns[1] |= {"annotations": [], "tool_calls": [], "id": "m", "refusal": None}
    options = {
        "messages": turns,
        "max_tokens": 9,
        "store": False,
        "metadata": {"a": "b"},
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "modalities": ["text"],
        "service_tier": "auto",
        "prediction": {"type": "content", "content": "a"},
        "reasoning_effort": "low",
        "response_format": {"type": "text"},
    }
    assert create(server, **options).choices[0].message.content == expected and not caplog.messages
    turns[1]["mood"] = "glad"
    for _ in range(2):
        assert create(server, **options, extra_body={"colour": 1}).choices[0].message.content == expected
    assert [message.split("'")[1] for message in caplog.messages] == ["colour", "messages.mood"]


def test_every_parameter_of_the_openai_client_is_known():
    for theirs, ours in ((CompletionCreateParamsBase, CompletionRequest), (ChatParams, ChatRequest)):
        assert theirs.__annotations__.keys() <= ours.model_fields.keys()


def test_a_streamed_chat_adds_up_and_fills_the_context_by_default(server):
    options = {"logprobs": True, "top_logprobs": 2, "temperature": 0}
    whole, chunks = (
        create(server, **options),
        [chunk.choices[0] for chunk in create(server, **options, stream=True)],
    )
    (choice,) = whole.choices
    assert whole.usage.total_tokens == 64
    assert [chunk.delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert "".join(chunk.delta.content for chunk in chunks) == choice.message.content
    scores = [score for chunk in chunks for score in chunk.logprobs.content]
    assert scores == choice.logprobs.content
    assert (
        bytes(byte for score in scores for byte in score.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert all(
        len(score.top_logprobs) == 2 and score.top_logprobs[0].token == score.token for score in scores
    )


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"verbosity": "low"}, "verbosity"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "chat_template_kwargs"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": MESSAGES[:1]}, "messages"),
        ({"top_logprobs": 1}, "top_logprobs"),
    ],
)
def test_refusals(server, options, param):
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, **options)
    assert caught.value.param == param


def test_a_model_without_a_template_points_to_completions(tmp_path):
    with (
        serving(write_tiny(tmp_path)) as server,
        pytest.raises(openai.BadRequestError, match="/v1/completions"),
    ):
        create(server)


def test_a_template_cannot_reach_into_python():
    with pytest.raises(UserError, match="unsafe"):
        ChatTemplate.of(chat_tokenizer("{{ messages.__class__.__mro__ }}")).encode(MESSAGES)


@pytest.mark.slow
def test_a_real_template_gives_the_ids_that_transformers_gives():
    from transformers import AutoTokenizer

    folder = cached_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES[1:], add_generation_prompt=True
    )
    assert ChatTemplate.of(SubwordTokenizer.fetch(str(folder))).encode(MESSAGES[1:]) == theirs["input_ids"]
