"""Constrained decoding: a grammar masks the tokens that may come next. llguidance does the parsing."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raytrainer.errors import RunFailed, UserError
from raytrainer.tokenizers.text import TextTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

Schema = Mapping[str, Any]

# Bounded, or a weak model writes white space until it runs out of tokens.
JSON_SPACE = r"(?: |\n[ \t]{0,24})"


def json_rule(schema: Schema, name: str) -> str:
    """Return the Lark expression for the JSON values that `schema` admits. Errors call the schema `name`."""
    from llguidance import LLMatcher

    if not isinstance(schema, Mapping):
        raise UserError(f'{name} takes a JSON schema, such as {{"type": "object"}}')
    # In lenient mode a keyword that cannot be enforced is a warning, which can be told from a mere label.
    options = {"whitespace_pattern": JSON_SPACE, "lenient": True}
    try:
        rule = f"%json {json.dumps({**schema, 'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} is not JSON ({error})") from None
    _, problems = LLMatcher.validate_grammar_with_warnings(f"start: {rule}")
    for problem in problems:
        if not problem.startswith("Unknown format"):
            raise UserError(f"{name} cannot be enforced ({_summary(problem)}); simplify the schema")
    return rule


def _summary(problem: str) -> str:
    """Shorten llguidance's message to one line, without its excerpt of the grammar."""
    message = re.split(r"\n +\d+ \| |\n<state>|, falling back", problem)[0]
    return " ".join(message.rpartition("failed to compile JSON schema:")[2].split())[:200]


class GrammarMatcher:
    """Where one sequence stands in a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())

    @property
    def is_complete(self) -> bool:
        """Whether the text would be valid if it ended here."""
        return self._matcher.is_accepting()

    def mask(self, logits: np.ndarray, ends: Collection[int]) -> np.ndarray:
        """Return `logits` (V,) with -inf for each token that breaks the grammar, or that ends it too soon."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        allowed[list(ends)] = self.is_complete
        if self._matcher.is_error() or not allowed.any():
            why = _summary(self._matcher.get_error())
            raise RunFailed(f"no token of this model can continue the schema ({why}); simplify the schema")
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, in which `token_bytes` is the text of each token."""

    def __init__(self, tokenizer: TextTokenizer, token_bytes: Sequence[bytes]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, token_bytes)))

    def compile(self, lark: str) -> GrammarMatcher:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, lark, log_level=0)
        matcher.compute_bitmask()  # fails now if the vocabulary cannot even begin the text
        if matcher.is_error():
            why = _summary(matcher.get_error())
            raise UserError(f"this model cannot write what the schema asks for ({why}); simplify the schema")
        return GrammarMatcher(matcher)


class _Vocabulary:
    """A tokenizer in the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: TextTokenizer, token_bytes: Sequence[bytes]) -> None:
        self.eos_token_id, self.tokens, self._tokenizer = tokenizer.end_of_text, list(token_bytes), tokenizer
        self._spelled = {
            piece.decode(): token
            for token, piece in enumerate(token_bytes)
            if piece != tokenizer.token_bytes[token]
        }
        self._spelling = re.compile(f"({'|'.join(map(re.escape, self._spelled)) or '(?!)'})")

    def __call__(self, text: str) -> list[int]:
        """Encode text that the grammar forces, so that the model reads it in the tokens it was trained on."""
        ids: list[int] = []
        for part in filter(None, self._spelling.split(text)):
            try:
                encoded = self._tokenizer.encode_pieces([part], [False])[0].tolist()
            except UserError:
                return []
            ids += [self._spelled[part]] if part in self._spelled else encoded
        # A normalizer may have changed the text. With no ids, any tokens that spell it are allowed.
        return ids if b"".join(self.tokens[token] for token in ids) == text.encode() else []
