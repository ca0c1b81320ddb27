import json

import pytest

import raytrainer
from raytrainer.cli import main
from raytrainer.tokenizers.text import CharTokenizer
from tests.generation.models import write_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), tokenizer=CharTokenizer(map(chr, range(32, 500))))


def test_prints_or_writes_the_prompt_and_its_continuation(model, capsys, tmp_path):
    text = raytrainer.load(model).generate("To be", seed=4, max_tokens=30, top_k=5, top_k_start=50)
    command = ["sample", model, "--prompt", "To be", "--seed", "4", "--max-tokens", "30"]
    command += ["--top-k", "5", "--top-k-start", "50"]
    assert main(command) == 0
    assert capsys.readouterr().out == f"To be{text}\n"
    assert main([*command, "--stop", text[9:12], "--out", str(tmp_path / "out.txt")]) == 0
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == "To be" + text.split(text[9:12])[0]


def test_penalties_count_what_has_been_written_and_a_bias_adds_to_a_logit(model, capsys):
    def written(*flags):
        command = ["sample", model, "--prompt", "aab", "--temperature", "0", "--max-tokens", "30", *flags]
        assert main(command) == 0
        return capsys.readouterr().out[3:-1]

    loaded, bias = raytrainer.load(model), {ord(letter) - 32: 60 for letter in "abc"}
    text = written("--logit-bias", json.dumps(bias), "--frequency-penalty", "0.4", "--presence-penalty", "-1")
    assert set(text) == set("abc")
    for size in range(12):  # the context holds 16
        scores = {
            letter: loaded.logprobs("aab" + text[:size], letter)[0].logprob
            - 0.4 * text[:size].count(letter)
            + (letter in text[:size])
            for letter in "abc"
        }
        assert text[size] == max(scores, key=scores.get)
    assert json.loads(written("--json-schema", '{"enum": ["yes", "no"]}')) in ("yes", "no")


def test_a_shorter_context_forgets_what_came_before_it(model, capsys):
    def continuation(start, *flags):
        prompt = f"{start * 2} end"
        assert (
            main(["sample", model, "--prompt", prompt, "--temperature", "0", "--max-tokens", "20", *flags])
            == 0
        )
        return capsys.readouterr().out.removeprefix(prompt)

    assert continuation("One") != continuation("Two")
    assert continuation("One", "--context", "4") == continuation("Two", "--context", "4")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context", "0"], "context takes"),
        (["--min-p", "2"], "min_p"),
        (["--repetition-penalty", "0"], "repetition_penalty takes"),
        (["--logit-bias", '{"469": 1}'], "at most 468"),
        (["--logit-bias", "5=1"], "takes a JSON object"),
        (["--json-schema", '{"type": "text"}'], "Invalid type"),
        (["--prompt", "€"], "no id for '€'"),
        (["--out", "."], "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(model, capsys, flags, message):
    assert main(["sample", model, *flags]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1
