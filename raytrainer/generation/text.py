"""A job whose tokens become text as they come: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence
from typing import Any

from raytrainer.generation.jobs import Finish, GenerationRequest, Seed
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.prompts import Prompt
from raytrainer.tokenizers.text import TextTokenizer


class TextRequest(GenerationRequest):
    def __init__(
        self,
        tokenizer: TextTokenizer,
        prompt: Prompt,
        sampler: Sampler,
        seed: Seed = None,
        stop: Sequence[str] = (),
        **scoring: Any,
    ) -> None:
        super().__init__(prompt, sampler, seed, **scoring)
        self.text = ""
        """The continuation so far. It only ever grows."""
        self._pieces, self._stop = tokenizer.token_bytes, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self._taken = 0

    @property
    def output_size(self) -> int:
        return len(self.text)

    def take_text(self) -> str:
        """What `text` has gained since the last call."""
        new, self._taken = self.text[self._taken :], len(self.text)
        return new

    def append(self, token: int) -> None:
        super().append(token)
        if token in self.prompt.ends:
            return
        pending = self._held + self._decoder.decode(self._pieces[token])
        if found := [at for stop in self._stop if (at := pending.find(stop)) >= 0]:
            self.text += pending[: min(found)]
            super().end("stop")
            return
        safe = next((at for at in range(len(pending)) if self._may_stop(pending[at:])), len(pending))
        self.text += pending[:safe]
        self._held = pending[safe:]

    def end(self, finish: Finish, error: Exception | None = None) -> None:
        if self.finish is None:
            self.text += self._held + self._decoder.decode(b"", final=True)
        super().end(finish, error)

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)
