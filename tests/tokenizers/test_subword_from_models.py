"""What the tokenizers of pretrained models bring along."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from raytrainer.config.data import DataConfig
from raytrainer.data.mixture import open_data
from raytrainer.data.readers import streams
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.convert.support import TEXT, cached_model
from tests.data.support import tokens


@pytest.fixture(scope="module")
def llama_like():
    """Like Llama 2's: a BOS token, and a space that it adds before the first word."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return SubwordTokenizer({"tokenizer.json": backend.to_str().encode()})


def test_a_prompt_starts_as_it_does_in_transformers(llama_like, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(llama_like.files()["tokenizer.json"])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert llama_like.start_of_text == (1,)
    assert [1, *llama_like.encode(TEXT)] == theirs(TEXT).input_ids


def test_the_added_space_is_dropped_at_the_start_and_kept_in_a_continuation(llama_like):
    assert llama_like.decode([1, *llama_like.encode("It was")]) == "It was"
    assert llama_like.decode(llama_like.encode("the best")) == " the best"


def test_special_tokens_count_only_in_markup(llama_like):
    assert llama_like.encode_markup("<s>It</s>").tolist() == [1, *llama_like.encode("It"), 2]
    assert not {1, 2} & set(llama_like.encode("<s>It</s>"))


def test_the_fingerprint_follows_what_decides_ids(llama_like):
    spec = json.loads(llama_like.files()["tokenizer.json"])

    def fingerprint(**changes):
        return SubwordTokenizer({"tokenizer.json": json.dumps(spec | changes).encode()}).fingerprint()

    assert fingerprint(decoder=None) == llama_like.fingerprint()
    assert fingerprint(post_processor=None) != llama_like.fingerprint()
    assert fingerprint(normalizer={"type": "Lowercase"}) != llama_like.fingerprint()


@pytest.mark.slow
def test_gpt2s_fingerprint_survives_transformers(tmp_path):
    folder = cached_model("openai-community/gpt2")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert SubwordTokenizer.fetch(str(tmp_path)).fingerprint() == SubwordTokenizer.fetch(folder).fingerprint()


def test_prepared_documents_start_with_the_bos_token(llama_like, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAINER_CACHE", str(tmp_path / "cache"))
    (tmp_path / "text.txt").write_text(TEXT * 10)
    plan = open_data(DataConfig(path=str(tmp_path / "text.txt")), llama_like)
    stream = plan.build(plan.cache).stream("train")
    assert stream.read(stream.document_starts(), 2).tolist() == [[1, llama_like.encode("It was")[0]]]


@pytest.mark.parametrize(
    ("normalizer", "pre_tokenizer"),
    [
        (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
        (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    ],
)
def test_a_long_document_gains_one_prefix_space_and_a_released_run_keeps_its_many(
    normalizer, pre_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAYTRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(streams, "BLOCK", 200)
    backend, text = tokenizers.Tokenizer(models.BPE()), TEXT * 30
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=1, special_tokens=["</s>"]))
    tokenizer = SubwordTokenizer({"tokenizer.json": backend.to_str().encode()})
    (tmp_path / "text.txt").write_text(text)

    def prepared(version):
        plan = open_data(DataConfig(path=str(tmp_path / "text.txt"), reader_version=version), tokenizer)
        corpus = plan.build(plan.cache)
        return [*tokens(corpus, "train"), *tokens(corpus, "val")][:-1]

    assert len(prepared(1)) > len(tokenizer.encode(text)) + 5
    assert prepared(None) == tokenizer.encode(text).tolist()
