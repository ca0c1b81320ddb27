"""What llama.cpp can run: which of our models, and which tokenizers.

It fixes in its code much that transformers reads from config.json, so fitting a family is not enough.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from raytrainer.convert.families import Family, differing, preferred_first
from raytrainer.errors import UserError
from raytrainer.model.architecture import Architecture
from raytrainer.model.rope import DEFAULT_RAMPS
from raytrainer.tokenizers.portable import as_subword
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import CharTokenizer, TextTokenizer


@dataclass(frozen=True)
class Graph:
    """How llama.cpp computes one of its architectures."""

    mlp: str = "swiglu"
    has_bias: bool = False
    free_head_size: bool = False
    """Whether the heads together may be of another size than the width."""
    adjacent_pairs: bool = False
    """Whether it rotates channel 2i with 2i + 1, where we rotate i with i + D/2."""
    needs_head: bool = False
    """Whether a tied head must be stored too."""
    scalings: tuple[str, ...] = ("none", "linear", "yarn")
    nope_every: int = 0
    global_every: int = 0
    """If it has sliding windows: every so many layers, one is global."""
    layers_of_27b: int = 0
    """It knows Gemma 27B by its depth, and scales that one's attention by width / heads."""


GRAPHS = {
    "gpt2": Graph(mlp="gelu", has_bias=True),
    "gptneox": Graph(mlp="gelu", has_bias=True, needs_head=True),
    "llama": Graph(
        has_bias=True, free_head_size=True, adjacent_pairs=True, scalings=("none", "linear", "yarn", "llama3")
    ),
    "arcee": Graph(mlp="relu2", free_head_size=True, adjacent_pairs=True),
    "smollm3": Graph(free_head_size=True, adjacent_pairs=True, nope_every=4),
    "qwen2": Graph(has_bias=True),
    "qwen3": Graph(free_head_size=True),
    "phi3": Graph(),
    "olmo2": Graph(needs_head=True),
    "gemma2": Graph(mlp="geglu", free_head_size=True, global_every=2, layers_of_27b=46),
    "gemma3": Graph(mlp="geglu", free_head_size=True, global_every=6, layers_of_27b=62),
}


def closest_family(
    arch: Architecture, weights: Mapping[str, Tensor] | None = None
) -> tuple[Family, dict[str, Any]]:
    """The family as which llama.cpp would run `arch`, and the keys in the way with the values needed."""
    candidates = [
        (family, family.obstacles(arch, weights) | _obstacles(arch, family.gguf))
        for family in preferred_first(arch)
        if family.gguf
    ]
    return min(candidates, key=lambda candidate: len(candidate[1]))


def _obstacles(arch: Architecture, name: str) -> dict[str, Any]:
    graph, plain_head_size = GRAPHS[name], arch.width // arch.heads
    head_size = arch.head_size if graph.free_head_size else plain_head_size
    needed = {
        # It has only the tanh form of GELU, which is within 5e-4 of the exact one.
        "mlp": "gelu_exact" if (arch.mlp, graph.mlp) == ("gelu_exact", "gelu") else graph.mlp,
        "bias": arch.bias and graph.has_bias,
        "head_size": head_size,
        "rope_scaling": arch.rope_scaling if arch.rope_scaling in graph.scalings else "none",
        "nope_layers": _every(graph.nope_every, arch.layers),
    }
    if arch.rope_scaling == "yarn":
        needed["rope_ramp"] = DEFAULT_RAMPS["yarn"]
    if graph.global_every:
        needed["global_layers"] = _every(graph.global_every, arch.layers)
        needed["attention_scale"] = (
            plain_head_size if arch.layers == graph.layers_of_27b else head_size
        ) ** -0.5
    if name == "gemma2":
        needed |= {
            "attention_softcap": arch.attention_softcap or 50,
            "logit_softcap": arch.logit_softcap or 30,
        }
        needed["tied"] = True
    return differing(arch, needed)


def _every(period: int, layers: int) -> list[int]:
    return list(range(period - 1, layers, period)) if period else []


def exact_context(arch: Architecture, family: Family) -> int:
    """How far llama.cpp computes the model rightly: only to the end of a window that it lacks."""
    windows = [spec.window for spec in arch.attention_specs if spec.window]
    return arch.context if GRAPHS[family.gguf or ""].global_every else min([arch.context, *windows])


def keys_in_the_way(obstacles: Mapping[str, Any]) -> str:
    """As flags that a user can add to `train`."""
    spelled = {key: json.dumps(value, separators=(",", ":")).strip('"') for key, value in obstacles.items()}
    return " ".join(f"--model.{key} {value}" for key, value in spelled.items())


# llama.cpp does not read a tokenizer's regular expression, but has one built in for each name.
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _plain_words(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


PRE_TOKENIZERS = {
    "gpt-2": (["ByteLevel"], False),
    "smollm": (["Digits", "ByteLevel"], False),
    "llama-bpe": ([_plain_words(r"\p{N}{1,3}")], True),
    "dbrx": ([_plain_words(r"\p{N}{1,3}")], False),
    "qwen2": ([_plain_words(r"\p{N}")], False),
    "gpt-4o": ([_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")], False),
    "tekken": ([_cased_words(r"\p{N}")], True),
}
"""By llama.cpp's name: how text is split, and whether a word in the vocabulary skips the merges."""

SENTENCEPIECE = "default"
"""The name for SentencePiece's kind of BPE, as in Llama 2, Mistral and Gemma, which does not split text."""


def pre_tokenizer_of(tokenizer: TextTokenizer) -> str:
    """llama.cpp's name for how `tokenizer` splits text. Refuses one that it would split otherwise."""
    if isinstance(tokenizer, CharTokenizer):
        raise UserError("llama.cpp has no char tokenizer; train with --data.tokenizer byte or bpe")
    spec = json.loads(as_subword(tokenizer).backend.to_str())
    model = spec["model"]
    normalizers, splitters = _steps(spec["normalizer"]), _steps(spec["pre_tokenizer"])
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise _refused(f"model, a kind of {model['type']}")
    if model["byte_fallback"]:
        if not all(map(_only_marks_spaces, normalizers + splitters)):
            raise _refused("normalizer or pre_tokenizer")
        return SENTENCEPIECE
    if any(step["type"] != "NFC" for step in normalizers):
        raise _refused("normalizer")
    if any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in splitters):
        splits = [split for step in splitters if (split := _split_by(step))]
        for name, known in PRE_TOKENIZERS.items():
            if known == (splits, model["ignore_merges"]) or not (model["merges"] or model["ignore_merges"]):
                return name
    raise _refused("pre_tokenizer")


def _steps(part: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for inner in part.get("normalizers", part.get("pretokenizers")) for step in _steps(inner)]


def _split_by(step: Mapping[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "use_regex": splits}:
            return "ByteLevel" if splits else None
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            return pattern
    return "unknown"


def _only_marks_spaces(step: Mapping[str, Any]) -> bool:
    match step:
        case {"type": "Prepend", "prepend": "▁"} | {"type": "Metaspace", "replacement": "▁", "split": False}:
            return True
        case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
            return step.get("content", "▁") == "▁"
    return False


def _refused(part: str) -> UserError:
    return UserError(f"llama.cpp has nothing like the tokenizer's {part}; export with --format hf")


def strips_after_special_tokens(tokenizer: SubwordTokenizer) -> bool:
    """Whether it drops the spaces after a special token, as Phi-3's does."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    of_phi3 = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
    return any(token.rstrip for token in added) and of_phi3 <= {token.content for token in added}
