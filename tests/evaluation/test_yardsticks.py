"""What xz and other models reach on the text that a validation scores."""

import lzma
from pathlib import Path

import pytest

import raytrainer
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.evaluation.support import choice_items, write_items
from tests.generation.models import write_tiny
from tests.support import json_lines, made_up_text

BITS, XZ, COMPARED = (f"val/{name}bits_per_byte" for name in ("", "xz_", "compare_"))


def xz_bits(text):
    return 8 * len(lzma.compress(text, preset=9 | lzma.PRESET_EXTREME)) / len(text)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home, subwords = tmp_path_factory.mktemp("models"), SubwordTokenizer.train([made_up_text(2000)], 300)
    return write_tiny(home / "bytes"), write_tiny(home / "subwords", tokenizer=subwords, context=24)


def test_a_model_of_another_tokenizer_gets_what_it_gets_alone(models, tmp_path):
    documents = [{"text": made_up_text(700, seed)} for seed in range(3)]
    file = write_items(tmp_path / "texts.jsonl", documents)
    for model, other in (models, models[::-1]):
        metrics = raytrainer.evaluate(model, file, compare=other)
        assert metrics[COMPARED] == pytest.approx(raytrainer.evaluate(other, file)[BITS], rel=0.01)
        assert metrics[COMPARED] != pytest.approx(metrics[BITS], rel=0.1)
        assert metrics[XZ] == pytest.approx(xz_bits("".join(d["text"] for d in documents).encode()), rel=0.03)


@pytest.mark.parametrize("windows", [0, 7])
def test_a_model_compared_with_itself_gets_the_same(models, tmp_path, windows):
    (tmp_path / "a.txt").write_text(made_up_text(1500))
    metrics = raytrainer.evaluate(models[0], tmp_path / "a.txt", windows=windows, compare=models[0])
    assert metrics[COMPARED] == pytest.approx(metrics[BITS], rel=1e-5)


def test_of_answers_only_the_scored_text_counts(models, tmp_path):
    pairs = [{"prompt": f"{at}?", "completion": "yes"} for at in range(60)]
    file = write_items(tmp_path / "pairs.jsonl", pairs)
    metrics = raytrainer.evaluate(models[0], file, compare=models[0])
    assert metrics[COMPARED] == pytest.approx(metrics[BITS], rel=1e-5)
    assert metrics[XZ] == pytest.approx(xz_bits(b"yes" * 60))


@pytest.mark.slow
def test_a_run_logs_xz_and_its_report_shows_the_yardsticks_and_benchmarks(tiny, models, tmp_path):
    quiz = write_items(tmp_path / "<b>quiz.jsonl", choice_items(8))
    run = raytrainer.train(tiny({"eval.benchmarks": [quiz]})).dir
    metrics, last = raytrainer.evaluate(run, compare=models[1]), json_lines(run)[-1]
    assert last[XZ] == metrics[XZ]
    page = Path(raytrainer.report(run, out=tmp_path / "r.html", compare=models[1])).read_text()
    assert f"where xz needs {metrics[XZ]:.3f} and {models[1]} needs {metrics[COMPARED]:.3f}" in page
    assert f"{last['bench/<b>quiz/accuracy']:.1%} ± " in page
    assert "Benchmark &lt;b&gt;quiz" in page and "<b>quiz" not in page
