"""Ollama's Modelfile for a GGUF file: the chat template in Go's syntax, the end tokens and the sampler."""

import json
import logging
import re

from raytrainer.config.outputs import SampleConfig
from raytrainer.convert.families import Family
from raytrainer.convert.llama_cpp import pre_tokenizer_of
from raytrainer.errors import UserError
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.text import ByteTokenizer, TextTokenizer

log = logging.getLogger(__name__)

OTHER_SPLITS = "Ollama splits numbers digit by digit, unless the model has --model.qk_norm false"

_CONTENT = "\ue000"  # of private use, so no template spells it


def modelfile(gguf_file: str, tokenizer: TextTokenizer, sample: SampleConfig) -> str:
    spell = as_subword(tokenizer).backend.id_to_token
    template = ChatTemplate.of(tokenizer)
    start = "".join(spell(token) or "" for token in tokenizer.start_of_text)
    source = go_template(template, start) if template else "{{ .Prompt }}"
    parameters = {
        "temperature": sample.temperature,
        "top_k": sample.top_k or tokenizer.vocab_size,
        "top_p": sample.top_p,
        "min_p": sample.min_p,
        "repeat_penalty": 1,  # Ollama's own penalty ruins a model of bytes
    }
    lines = [
        f"FROM ./{gguf_file}",
        *([f'TEMPLATE """{source}"""'] if source else []),
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
        *(
            f'PARAMETER stop "{end}"'
            for end in map(spell, tokenizer.stop_ids)
            if re.fullmatch(r'[^"\s]+', end or "")
        ),
    ]
    return "".join(f"{line}\n" for line in lines)


def splits_otherwise(family: Family, tokenizer: TextTokenizer) -> bool:
    """Whether Ollama gives other ids: it splits the text of every Qwen3 as Qwen's own tokenizer does."""
    has_merges = tokenizer.vocab_size > ByteTokenizer.vocab_size
    return family.gguf == "qwen3" and has_merges and pre_tokenizer_of(tokenizer) != "qwen2"


def go_template(template: ChatTemplate, start: str) -> str | None:
    """A Go template that writes chats as `template` does, less the `start` tokens, which Ollama adds.

    It is made from the text that `template` puts between the messages of a few chats.
    """
    turn = ["user", "assistant"]
    one, three = _between(template, ["user"]), _between(template, [*turn, *turn, "user"])
    if not (one and three) or three != [one[0], *three[1:3] * 2, one[1]]:
        log.warning(
            "the chat template has no form for Ollama, so write a TEMPLATE into the Modelfile yourself"
        )
        return None
    opening, after_user, after_assistant, prompt = three[0].removeprefix(start), three[1], three[2], three[-1]
    with_system = _between(template, ["system", "user"]) or [opening, "\n\n"]
    before_system, after_system = with_system[0].removeprefix(start), with_system[1]
    return "\n".join(
        [
            "{{- if .System }}" + _text(before_system) + "{{ .System }}" + _text(after_system),
            "{{- else }}" + _text(opening) + "{{ end }}",
            "{{- range $i, $message := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if eq .Role "user" }}{{ .Content }}',
            "{{- if $last }}" + _text(prompt) + "{{ else }}" + _text(after_user) + "{{ end }}",
            '{{- else if eq .Role "assistant" }}{{ .Content }}',
            "{{- if not $last }}" + _text(after_assistant) + "{{ end }}",
            "{{- end }}{{ end }}",
        ]
    )


def _between(template: ChatTemplate, roles: list[str]) -> list[str] | None:
    """The text before, between and after messages of these roles, or None if the template takes none such."""
    try:
        text = template.render([{"role": role, "content": _CONTENT} for role in roles], True)
    except UserError:
        return None
    parts = text.split(_CONTENT)
    return parts if len(parts) == len(roles) + 1 else None


def _text(literal: str) -> str:
    """As a quoted constant, in which no brace or quote can end the template."""
    escaped = json.dumps(literal, ensure_ascii=False)[1:-1].replace('\\"', "\\u0022")
    return '{{ "' + escaped + '" }}' if literal else ""
