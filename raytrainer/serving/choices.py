"""From a sequence's tokens to one of OpenAI's choices, whole or in the pieces of a stream."""

import codecs
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from raytrainer.generation.reply import CallDelta, ReplyFormat, ReplyParser
from raytrainer.generation.request import TextRequest
from raytrainer.serving.protocol import (
    ChatChoice,
    ChatMessage,
    ChosenLogprob,
    CompletionChoice,
    CompletionLogprobs,
    FinishReason,
    ToolCall,
    TopLogprob,
)
from raytrainer.serving.scheduler import RequestOutput
from raytrainer.tokenizers.text import TextTokenizer


class ChoiceWriter(ABC):
    """Turns one sequence's progress into one of OpenAI's choices: a piece of a stream, or the whole."""

    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest) -> None:
        self.sequence, self._tokenizer = sequence, tokenizer
        self._tokens_sent, self._characters_sent = len(sequence.prompt.tokens), 0

    def write(self, progress: RequestOutput) -> Mapping[str, Any]:
        """The choice with all that the sequence has gained since the last call."""
        text = self.sequence.text[self._characters_sent : progress.output_size]
        indices = range(self._tokens_sent, progress.tokens)
        self._tokens_sent, self._characters_sent = progress.tokens, progress.output_size
        finish: Any = progress.finish
        return self._choice(progress.choice, text, indices, finish)

    @abstractmethod
    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> Mapping[str, Any]: ...


class CompletionWriter(ChoiceWriter):
    """Writes a choice of /v1/completions."""

    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest, prompt: str, echo: bool) -> None:
        super().__init__(tokenizer, sequence)
        self._prompt, self._echo = prompt, prompt if echo else ""
        self._tokens_sent = 0 if echo else self._tokens_sent
        self._offset = 0 if echo else len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> CompletionChoice:
        text, self._echo = self._echo + text, ""
        logprobs = None if self.sequence.top_scores is None else self._logprobs(indices)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, indices: range) -> CompletionLogprobs:
        logprobs = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for at in indices:
            token, score = (
                self.sequence.tokens[at],
                self.sequence.scores.get(at),
            )  # nothing predicts the first token
            top = None
            if score:
                top = {
                    self._tokenizer.spell(id_): value
                    for id_, value in (score.top | {token: score.logprob}).items()
                }
            logprobs["tokens"].append(self._tokenizer.spell(token))
            logprobs["token_logprobs"].append(score.logprob if score else None)
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(self._offset)
            self._offset += self._width(token)
        return logprobs

    def _width(self, token: int) -> int:
        """Count a token's characters in the text. A special one has some only where the prompt spells it."""
        if piece := self._tokenizer.token_bytes[token]:
            return len(self._decoder.decode(piece))
        spelling = self._tokenizer.spell(token)
        return len(spelling) if self._prompt.startswith(spelling, self._offset) else 0


class ChatWriter(ChoiceWriter):
    """Writes a choice of /v1/chat/completions."""

    def __init__(
        self, tokenizer: TextTokenizer, sequence: TextRequest, form: ReplyFormat, stream: bool
    ) -> None:
        super().__init__(tokenizer, sequence)
        self._parser, self._stream = ReplyParser(form), stream

    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> ChatChoice:
        delta = self._parser.feed(text, is_last=finish is not None)
        message = ChatMessage(content=delta.content)
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["content"], message["tool_calls"] = (
                delta.content or None,
                list(map(self._call, delta.calls)),
            )
        if finish == "stop" and self._parser.call_count:
            finish = "tool_calls"
        if indices.start == len(self.sequence.prompt.tokens):
            message["role"] = "assistant"
        choice = ChatChoice(index=index, logprobs=None, finish_reason=finish)
        choice["delta" if self._stream else "message"] = message
        if self.sequence.top_scores is not None:
            choice["logprobs"] = {"content": [self._chosen(at) for at in indices]}
        return choice

    def _call(self, delta: CallDelta) -> ToolCall:
        call = ToolCall(function={"arguments": delta.arguments})
        if delta.name:
            call["id"], call["type"] = f"call_{uuid.uuid4().hex[:24]}", "function"
            call["function"]["name"] = delta.name
        if self._stream:
            call["index"] = delta.index
        return call

    def _chosen(self, at: int) -> ChosenLogprob:
        score = self.sequence.scores[at]
        top = [self._entry(token, logprob) for token, logprob in score.top.items()]
        return {**self._entry(self.sequence.tokens[at], score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> TopLogprob:
        return {
            "token": self._tokenizer.spell(token),
            "logprob": logprob,
            "bytes": [*self._tokenizer.token_bytes[token]],
        }
