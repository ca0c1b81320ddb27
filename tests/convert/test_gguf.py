"""GGUF exports, run by real llama.cpp."""

import json
import re

import gguf
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import raytrainer
from raytrainer.convert.export import where_it_runs, write_export
from raytrainer.convert.llama_cpp import PRE_TOKENIZERS
from raytrainer.convert.loading import read_model
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.tokenizers.chat import ChatTemplate
from raytrainer.tokenizers.subword import SubwordTokenizer
from raytrainer.tokenizers.text import ByteTokenizer, CharTokenizer
from tests.convert.llama_server import greedy, ollama_serving, our_perplexity, perplexity, serving
from tests.convert.pretrained import YARN, save_named
from tests.convert.support import TEXT, build, cached_model, tiny_bpe, tiny_stored
from tests.support import made_up_text

AWKWARD = [
    "Hello  world,\tit's   I'LL\n\n\n 12345678 and 3.14159! \r\n",
    " naïve café — “東京” \uff21\uff22 🙂👩‍👩‍👧 שלום नमस्ते",
    "    def f(x):\n        return x**2  # camelCase/HTTPServer\n\n",
    "a\u00a0b\u200b \u2003 ²½ ... $$$'s",
    " ",
    "\n",
]
AS_LLAMA_CPP_HAS_THEM = {
    "gpt2": {},
    "llama 3.1": {"attention_bias": True, "mlp_bias": True},
    "llama tied": {"rope_scaling": YARN},
    "mistral full": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen2": {},
    "qwen3": {},
    "arcee": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "phi3 partial": {},
    "smollm3": {},
    "olmo2": {"tie_word_embeddings": True},
    "gpt_neox": {},
}


def exported(stored, tmp_path, quantize=None):
    write_export(stored, Folder.at(tmp_path / "out"), "gguf", quantize)
    return tmp_path / "out"


def portable(tokenizer, **keys):
    return tiny_stored(tokenizer, style="portable", **keys)


def field(folder, name):
    return gguf.GGUFReader(folder / "model.gguf").fields[name].contents()


def assert_same_ids(post, tokenizer, texts=AWKWARD):
    for text in texts:
        ids = tokenizer.encode(text).tolist()
        assert post("/tokenize", content=text, add_special=True)["tokens"] == [*tokenizer.start_of_text, *ids]
        assert post("/detokenize", tokens=ids)["content"] == tokenizer.decode(ids)


@torch.no_grad()
def assert_same_greedy_text(post, stored, prompt, count):
    ids = [*stored.tokenizer.start_of_text, *stored.tokenizer.encode(prompt).tolist()]
    theirs = greedy(post, ids, count)
    ours = build(stored).logits({"inputs": torch.tensor([ids + theirs[:-1]])})[0, len(ids) - 1 :].argmax(-1)
    assert theirs == ours.tolist() and len(theirs) == count


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("name", AS_LLAMA_CPP_HAS_THEM)
def test_llama_cpp_computes_the_same_past_windows_and_original_lengths(tmp_path, name):
    save_named(tmp_path / "in", name, **AS_LLAMA_CPP_HAS_THEM[name])
    stored = read_model(tmp_path / "in")
    ids, letter = stored.tokenizer.encode(TEXT).tolist()[:30], int(stored.tokenizer.encode("a")[0])
    in_float32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    with serving(exported(stored, tmp_path), *in_float32) as post:
        # The bias keeps the text valid UTF-8. The reported probabilities are those before it.
        steps = post("/completion", prompt=ids, n_predict=4, n_probs=10, logit_bias=[[letter, 1000]])
    ours = build(stored).logits({"inputs": torch.tensor([ids + [letter] * 3])})[0, -4:].log_softmax(-1)
    for expected, step in zip(ours, steps["completion_probabilities"], strict=True):
        top = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        assert list(top.values()) == pytest.approx(expected[list(top)].tolist(), abs=0.01)


def byte_level(name):
    splits, ignore_merges = PRE_TOKENIZERS[name]
    known = {"ByteLevel": [], "Digits": [pre_tokenizers.Digits(individual_digits=True)]}
    steps = known.get(splits[0], [pre_tokenizers.Split(tokenizers.Regex(splits[0]), "isolated")])
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in splits)
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Merges that were learned across words apply wherever llama.cpp fails to split.
    backend.train_from_iterator(AWKWARD, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    backend.add_special_tokens(["<|endoftext|>"])
    backend.add_tokens(["return"])
    return SubwordTokenizer({"tokenizer.json": backend.to_str().encode()})


def sentencepiece(prefix):
    """Like Llama 2's with a prefix, and like Gemma's without."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    )
    first = ["<unk>", "<s>", "</s>", *(f"<0x{value:02X}>" for value in range(256))]
    backend.train_from_iterator(AWKWARD[::2], trainers.BpeTrainer(vocab_size=350, special_tokens=first))
    vocabulary = backend.get_vocab()
    merges = [  # as transformers converts one: every way to make each token, in the tokens' order
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.get)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    whole = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    whole.normalizer = backend.normalizer
    whole.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    whole.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    whole.add_special_tokens(first[:3])
    whole.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    return SubwordTokenizer({"tokenizer.json": whole.to_str().encode()})


TOKENIZERS = {
    "byte": ByteTokenizer,
    "bpe": lambda: SubwordTokenizer.train(AWKWARD, 400),
    "llama 2": lambda: sentencepiece(prefix=True),
    "gemma": lambda: sentencepiece(prefix=False),
    **{name: lambda name=name: byte_level(name) for name in PRE_TOKENIZERS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_same_ids_on_awkward_text(tmp_path, name):
    tokenizer, texts = TOKENIZERS[name](), AWKWARD
    if name in ("gpt-4o", "tekken"):  # llama.cpp's own form of these two splits words at combining marks
        texts = [text.removesuffix("नमस्ते") for text in texts]
    with serving(exported(portable(tokenizer), tmp_path)) as post:
        assert_same_ids(post, tokenizer, texts)


@pytest.mark.slow
def test_a_model_trained_from_nothing_and_tuned_with_lora_runs_in_every_type(tmp_path, tiny):
    keys = {"model": {"style": "portable", "context": 64}, "train.steps": 40}
    first = raytrainer.train(tiny(keys, "first")).dir
    tuning = {"init.model": first, "lora.rank": 2, "optim.lr": 0.01, "model.context": 64, "train.steps": 10}
    stored = read_model(run := raytrainer.train(tiny(tuning, "tuned")).dir)
    for quantize in ("f16", "q8_0", "q4_0"):
        assert not raytrainer.main(
            ["export", run, f"--out={tmp_path / quantize}", "--format=gguf", f"--quantize={quantize}"]
        )
        tensors = gguf.GGUFReader(tmp_path / quantize / "model.gguf").tensors
        assert {tensor.tensor_type.name for tensor in tensors if "ffn_up" in tensor.name} == {
            quantize.upper()
        }
    with serving(tmp_path / "f16") as post:
        assert_same_greedy_text(post, stored, "The cat", 30)
    (tmp_path / "held-out.txt").write_text(text := made_up_text(2000, seed=1))
    ours = our_perplexity(build(stored), stored.tokenizer.encode(text), 64, 8)
    assert perplexity(tmp_path / "q8_0", tmp_path / "held-out.txt", 64, 8) == pytest.approx(ours, rel=0.01)
    assert perplexity(tmp_path / "q4_0", tmp_path / "held-out.txt", 64, 8) == pytest.approx(ours, rel=0.1)


@pytest.mark.slow
def test_smollm2_has_the_same_ids_and_the_same_chat_in_llama_server(tmp_path):
    source = cached_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    raytrainer.export(source, tmp_path / "out", "gguf", quantize="f16")
    model, messages = raytrainer.load(source), [{"role": "user", "content": "What is the capital of France?"}]
    with serving(tmp_path / "out") as post:
        assert_same_ids(post, model.tokenizer)
        (choice,) = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)["choices"]
    assert choice["finish_reason"] == "stop"
    assert choice["message"]["content"] == model.chat(messages, temperature=0, max_tokens=30)


QUOTING = (
    "{% if messages[0].role != 'system' %}Be {brief}.\n{% endif %}"
    '{% for m in messages %}{{ m.role }} {{ "{{" }}"""{{ m.content }}"""\n{% endfor %}'
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.mark.slow
def test_ollama_writes_chats_as_the_template_does_and_counts_the_same_tokens(tmp_path):
    tokenizer = SubwordTokenizer.train(AWKWARD, 400).with_chat_template(QUOTING)
    template, said = ChatTemplate.of(tokenizer), "12345678 and 3.14159"
    turns = [{"role": role, "content": said} for role in ("system", "user", "assistant", "user")]
    stored = portable(tokenizer, qk_norm=False, context=512)
    with ollama_serving(exported(stored, tmp_path)) as post:
        for messages in (turns, turns[1:], turns[3:]):
            shown = post("/api/chat", messages=messages, _debug_render_only=True)["_debug_info"]
            assert shown["rendered_template"] == template.render(messages, add_generation_prompt=True)
        assert post("/api/chat", messages=turns)["prompt_eval_count"] == len(template.encode(turns))
    assert "digit by digit" not in where_it_runs(stored.config, tokenizer)
    assert "digit by digit" in where_it_runs(portable(tokenizer).config, tokenizer)


def test_a_template_that_ollama_cannot_follow_is_left_out_and_that_is_said(tmp_path, caplog):
    numbering = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    folder = exported(portable(ByteTokenizer().with_chat_template(numbering)), tmp_path)
    assert "TEMPLATE" not in (folder / "Modelfile").read_text()
    assert "no form for Ollama" in caplog.text
    assert field(folder, "tokenizer.chat_template") == numbering


def test_generation_ends_at_every_end_token(tmp_path):
    ends = list(b"ab")
    with serving(exported(portable(ByteTokenizer().with_stop_ids(ends)), tmp_path)) as post:
        lengths = [len(greedy(post, [1], 5, logit_bias=[[token, 1000]])) for token in [*ends, 256, ord("c")]]
    assert lengths == [1, 1, 1, 5]


def test_the_context_ends_at_a_window_that_llama_cpp_lacks(tmp_path, caplog):
    stored = portable(ByteTokenizer(), qk_norm=False, sliding_window=20)
    assert field(exported(stored, tmp_path), "llama.context_length") == 20
    assert "the context ends at 20" in caplog.text
    assert "up to 20 tokens" in where_it_runs(stored.config, stored.tokenizer)


def test_rows_that_fill_no_block_stay_in_f16_and_that_is_said(tmp_path, caplog):
    exported(portable(ByteTokenizer(), mlp_ratio=1.5), tmp_path, "q8_0")
    assert "2 matrices stay in f16" in caplog.text


def test_what_all_rows_of_the_head_share_is_removed_before_rounding(tmp_path):
    stored = portable(ByteTokenizer())
    head = stored.weights["head.out.weight"].add_(100)
    tensors = gguf.GGUFReader(exported(stored, tmp_path, "q8_0") / "model.gguf").tensors
    (written,) = (tensor for tensor in tensors if tensor.name == "output.weight")
    rounded = torch.from_numpy(gguf.quants.dequantize(written.data, written.tensor_type))
    torch.testing.assert_close(rounded, head - head.mean(0), atol=0.01, rtol=0)


def lowercasing():
    spec = json.loads(tiny_bpe().backend.to_str()) | {"normalizer": {"type": "Lowercase"}}
    return SubwordTokenizer({"tokenizer.json": json.dumps(spec).encode()})


@pytest.mark.parametrize(
    ("make", "keys", "said"),
    [
        (ByteTokenizer, {"token_shift": True}, "--model.token_shift false"),
        (ByteTokenizer, {"value_embeddings": 1}, "--model.value_embeddings 0"),
        (ByteTokenizer, {"ngram_rows": 64}, "--model.ngram_rows 0"),
        (ByteTokenizer, {"logit_softcap": 30}, "--model.logit_softcap 0"),
        (ByteTokenizer, {"qk_norm": False, "mlp": "geglu"}, "--model.mlp swiglu"),
        (ByteTokenizer, {"qk_norm": False, "nope_layers": [0]}, r"--model.nope_layers \[\]"),
        (lambda: CharTokenizer(TEXT), {}, "--data.tokenizer byte"),
        (lowercasing, {}, "normalizer"),
    ],
)
def test_what_stands_in_the_way_is_named_before_training_and_at_export(tmp_path, make, keys, said):
    stored = tiny_stored(make(), **{"style": "portable"} | keys)
    with pytest.raises(UserError, match=said):
        exported(stored, tmp_path)
    assert not list(tmp_path.glob("out/*"))
    assert re.search(f"not in llama.cpp.*{said}", where_it_runs(stored.config, stored.tokenizer))


@pytest.mark.slow
@pytest.mark.parametrize("dry", [[], ["--dry-run"]])
def test_train_says_where_the_model_will_run(tiny, capsys, tmp_path, dry):
    for style, line in (
        ("modern", "not in llama.cpp, Ollama or vLLM, which need --model.style portable"),
        ("portable", "vLLM, llama.cpp and Ollama"),
    ):
        (tmp_path / "config.yaml").write_text(tiny({"model.style": style, "train.steps": 1}, style).to_yaml())
        assert not raytrainer.main(["train", str(tmp_path / "config.yaml"), *dry])
        assert line in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"format": "hf", "quantize": "q8_0"}, "--quantize is for --format gguf"),
        ({"format": "gguf", "quantize": "q8_0", "dtype": "float16"}, "leave one out"),
        ({"format": "gguf", "quantize": "q4_k_m"}, "takes one of q8_0, q4_0, f16"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(tmp_path, options, said):
    with pytest.raises(UserError, match=said):
        raytrainer.export("unread", tmp_path, **options)
