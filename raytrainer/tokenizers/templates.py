"""Gives a tokenizer a chat template that it did not come with, and finds where a template ends an answer."""

import json
import logging
import re
from typing import NamedTuple

from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import best_first
from raytrainer.storage.hub import HubRepo
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import template_in
from raytrainer.tokenizers.text import CHAT_TEMPLATE, PLAIN_TEMPLATE_HEADER, TextTokenizer

log = logging.getLogger(__name__)

_SETTINGS = "tokenizer_config.json"
_MOST_BYTES = 2**23  # a tokenizer_config.json may list thousands of special tokens
_PLAIN = """
{{- START }}
{%- if tools %}
    {{- 'Tools: ' + (tools | tojson) + '\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- 'Assistant: ' }}
        {%- if message['reasoning_content'] %}
            {{- '<think>' + message['reasoning_content'] + '</think>' }}
        {%- endif %}
        {{- message['content'] or '' }}
        {%- for call in message['tool_calls'] or [] %}
            {{- '<tool_call>' + (call['function'] | tojson) + '</tool_call>' }}
        {%- endfor %}
        {{- END }}
    {%- else %}
        {{- (message['role'] | capitalize) + ': ' + message['content'] + '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %}"""


class AnswerEnd(NamedTuple):
    """How a template sets an answer apart."""

    token: int | None
    """The special token that closes it."""
    text: str | None
    """Where there is no such token, the text that closes it."""
    after_space: bool
    """Whether the model writes a space first, which belongs to the template."""


def answer_end(template: ChatTemplate, tokenizer: TextTokenizer) -> AnswerEnd:
    """Find what follows the assistant's words, by rendering a short conversation."""
    turns = [("user", "QUESTION"), ("assistant", "ANSWER"), ("user", "FOLLOW-UP")]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        before, _, after = template.render(messages).partition("ANSWER")
        after_space = before == template.render(messages[:1], add_generation_prompt=True) + " "
    except UserError:  # as by a template that demands a system turn; the stop ids still end an answer
        return AnswerEnd(None, None, False)
    between = after.partition("FOLLOW-UP")[0].strip()
    for token, added in as_subword(tokenizer).backend.get_added_tokens_decoder().items():
        if added.special and between.startswith(added.content):
            return AnswerEnd(token, None, after_space)
    tag_or_line = re.match(r"<[^<>\s]+>|.+", between)
    return AnswerEnd(None, tag_or_line[0] if tag_or_line else None, after_space)


def with_template_of(own: Tokenizer, used: Tokenizer, data: str, may_differ: bool) -> Tokenizer:
    """Give `own` the template in which the tokenizer `used` wrote the chats of `data`."""
    assert isinstance(own, TextTokenizer) and isinstance(used, TextTokenizer)
    wanted = used.chat_template or _plain_template(own)
    if own.chat_template not in (None, wanted):
        problem = f"the chats of {data} were prepared with another chat template than the model's"
        if not may_differ:
            raise UserError(f"{problem}; give the raw files instead")
        log.warning(f"{problem}, so the model is trained with that one, and will carry it")
    return own if own.chat_template == wanted else own.with_chat_template(wanted)


def _plain_template(tokenizer: TextTokenizer) -> str:
    """The template that writes a chat as data is written for a tokenizer without one."""
    spell = tokenizer.spell
    start, end = "".join(map(spell, tokenizer.start_of_text)), spell(tokenizer.end_of_text)
    source = _PLAIN.replace("END", json.dumps(end)).replace("START", json.dumps(start))
    return PLAIN_TEMPLATE_HEADER + source


def with_named_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """Add the template that `data.chat_template` names. Generation then ends where its answers do."""
    if not isinstance(tokenizer, TextTokenizer):
        raise UserError(
            f"data.chat_template is for text, and the tokenizer is {tokenizer.kind}; leave it out"
        )
    try:
        source = _read_template(name)
        template = ChatTemplate(source, as_subword(tokenizer))
        end = answer_end(template, tokenizer)
        if not template.reads("messages"):
            raise UserError("it does not write the messages; name a Jinja chat template, or a model")
    except UserError as error:
        raise UserError(f"cannot use data.chat_template {name}: {error}") from None
    if end.token is None and end.text:
        log.warning(
            f"data.chat_template ends an answer with {end.text!r}, which is not a special token of this "
            "tokenizer. raytrainer stops there; give it to other programs as a stop string"
        )
    tokenizer = tokenizer.with_chat_template(source)
    return tokenizer if end.token is None else tokenizer.with_stop_ids([end.token])


def _read_template(name: str) -> str:
    """Read a template from a file, or from the folder, run or Hugging Face repository of a model."""
    if repo := HubRepo.named_by(name):
        place = Folder.at(repo.fetch([CHAT_TEMPLATE, _SETTINGS]))
    elif not (place := Folder.at(name)).exists():
        raise UserError("there is no such file; name a Jinja file, or a model")
    place = next(iter(best_first(place)), place) if place.names() else place
    try:
        if place.names():
            files = {file: _read(place / file) for file in (CHAT_TEMPLATE, _SETTINGS) if place.has(file)}
        else:
            files = {_SETTINGS if place.name.endswith(".json") else CHAT_TEMPLATE: _read(place)}
        source = template_in(files)
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"it cannot be read as UTF-8 text or a tokenizer's JSON ({error})") from None
    if not source:
        raise UserError("it has no chat template; name a Jinja file, or an instruction-tuned model")
    return source


def _read(file: Folder) -> bytes:
    with file.parent.open(file.name) as stream:
        if len(content := stream.read(_MOST_BYTES + 1)) > _MOST_BYTES:
            raise UserError(f"it is larger than {_MOST_BYTES >> 20} MB, too large for a template")
    return content.removeprefix(b"\xef\xbb\xbf")
