"""From a job's progress to one of OpenAI's choices: a piece of it in a stream, or the whole."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from raytrainer.generation.text import TextRequest
from raytrainer.serving.batcher import RequestOutput
from raytrainer.serving.responses import (
    ChatChoice,
    ChatMessage,
    ChosenLogprob,
    CompletionChoice,
    CompletionLogprobs,
    FinishReason,
    TokenLogprob,
)
from raytrainer.tokenizers.subword import END_OF_TEXT, SubwordTokenizer
from raytrainer.tokenizers.text import TextTokenizer


class ChoiceWriter(ABC):
    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest) -> None:
        self.sequence, self._tokenizer = sequence, tokenizer
        self._tokens_sent, self._characters_sent = len(sequence.prompt.tokens), 0

    def write(self, progress: RequestOutput) -> Mapping[str, Any]:
        """All that the job has gained since the last call."""
        text = self.sequence.text[self._characters_sent : progress.output_size]
        indices = range(self._tokens_sent, progress.tokens)
        self._tokens_sent, self._characters_sent = progress.tokens, progress.output_size
        finish: Any = progress.finish
        return self._choice(progress.choice, text, indices, finish)

    @abstractmethod
    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> Mapping[str, Any]: ...

    def _spell(self, token: int) -> str:
        if piece := self._tokenizer.token_bytes[token]:
            try:
                return piece.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
        if isinstance(self._tokenizer, SubwordTokenizer):
            return self._tokenizer.backend.id_to_token(token) or ""
        return END_OF_TEXT


class CompletionWriter(ChoiceWriter):
    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest, prompt: str, echo: bool) -> None:
        super().__init__(tokenizer, sequence)
        self._echo = prompt if echo else ""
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
                top = {self._spell(id_): value for id_, value in (score.top | {token: score.logprob}).items()}
            logprobs["tokens"].append(self._spell(token))
            logprobs["token_logprobs"].append(score.logprob if score else None)
            logprobs["top_logprobs"].append(top)
            logprobs["text_offset"].append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes[token]))
        return logprobs


class ChatWriter(ChoiceWriter):
    def __init__(self, tokenizer: TextTokenizer, sequence: TextRequest, stream: bool) -> None:
        super().__init__(tokenizer, sequence)
        self._stream = stream

    def _choice(self, index: int, text: str, indices: range, finish: FinishReason) -> ChatChoice:
        message = ChatMessage(content=text)
        if indices.start == len(self.sequence.prompt.tokens):
            message["role"] = "assistant"
        choice = ChatChoice(index=index, logprobs=None, finish_reason=finish)
        choice["delta" if self._stream else "message"] = message
        if self.sequence.top_scores is not None:
            choice["logprobs"] = {"content": [self._chosen(at) for at in indices]}
        return choice

    def _chosen(self, at: int) -> ChosenLogprob:
        score = self.sequence.scores[at]
        top = [self._entry(token, logprob) for token, logprob in score.top.items()]
        return {**self._entry(self.sequence.tokens[at], score.logprob), "top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> TokenLogprob:
        return {
            "token": self._spell(token),
            "logprob": logprob,
            "bytes": [*self._tokenizer.token_bytes[token]],
        }
