"""Text from a model, a file or a file's name never acts on a terminal or in a spreadsheet."""

import ast
import csv
import sys
from pathlib import Path

import pytest

import raytrainer
from raytrainer.cli import main
from raytrainer.stdio import printable
from raytrainer.tokenizers.text import CharTokenizer
from tests.conftest import ROOT
from tests.data.support import write
from tests.generation.models import write_tiny
from tests.support import TINY, flags, made_up_text

ACTIVE = "\x1b]0;x\x07\x9b2J\r\u202e"
SPELLED = r"\x1b]0;x\x07\x9b2J\r\u202e"


def is_inert(text):
    return not set(text) & set("\x1b\x07\x9b\r\u202e")


def test_ordinary_text_of_any_script_is_left_alone():
    text = "naïve\xa0東京\u3000نمی\u200cشود 👩\u200d🔬\tend\n"
    assert printable(text + ACTIVE) == text + SPELLED


def test_a_sample_is_escaped_on_a_terminal_and_exact_in_a_pipe(tmp_path, capsys, monkeypatch):
    model = write_tiny(tmp_path, tokenizer=CharTokenizer(ACTIVE))
    text = ACTIVE + raytrainer.load(model).generate(ACTIVE, seed=1, max_tokens=20)
    assert not is_inert(text.removeprefix(ACTIVE))
    command = ["sample", model, "--prompt", ACTIVE, "--seed", "1", "--max-tokens", "20"]
    assert main(command) == 0
    assert capsys.readouterr().out == f"{text}\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(command) == 0
    assert capsys.readouterr().out == f"{printable(text)}\n"


@pytest.mark.parametrize(
    ("files", "status"),
    [
        ({"a.csv": 'en\x1b[2J,fr\x07\n"a cat","un chat"\n'}, 2),
        ({f"{ACTIVE}\n.jsonl": '{"text": "a"}\n{\n{\n'}, 2),
        ({f"{ACTIVE}.jsonl": '{"text": "a"}\n{"text": "b"}\n{\n'}, 0),
        ({"a.jsonl": '{"\\u001b[2J": "some words"}\n{"\\u001b[2J": "more words"}\n'}, 0),
    ],
)
def test_names_of_files_and_columns_are_escaped(tmp_path, capsys, files, status):
    inputs, out = write(tmp_path / "in", files), tmp_path / "out"
    options = {"out": out, "run.workers": 0, "max-bad-records": 1}
    assert main(["prepare", str(inputs), *flags(options)]) == status
    said = "".join(capsys.readouterr())
    assert is_inert(said) and r"\x1b" in said
    if status:
        assert said.count("\n") == 1
        with pytest.raises(raytrainer.UserError) as refusal:
            raytrainer.prepare(inputs, out, workers=0)
        assert is_inert(str(refusal.value))


def test_a_run_with_such_names_and_prompt_shows_and_logs_them_escaped(tmp_path, capsys):
    write(tmp_path, {f"{ACTIVE}.txt": made_up_text(2000)})
    run = tmp_path / f"run{ACTIVE}"
    values = {"data.path": tmp_path / f"{ACTIVE}.txt", "run.dir": run, "train.steps": 2}
    values |= {"sample.count": 1, "sample.every": 1, "sample.prompt": ACTIVE}
    assert main(["train", *flags(TINY | values)]) == main(["status", str(run)]) == 0
    for said in capsys.readouterr():
        assert is_inert(said) and SPELLED in said
    assert is_inert((run / "train.log").read_bytes().decode())


def test_no_cell_of_the_table_of_trials_is_a_formula(tiny, capsys):
    space = {"data.column": {"grid": ["=1+1", "@SUM(1)", " -2+3", f"+{ACTIVE}"]}, "optim.lr": {"grid": [0.5]}}
    result = raytrainer.tune(
        tiny({"tune.space": space, "tune.checks": 1, "train.steps": 1, "tune.trials": 5})
    )
    table = (Path(result.dir) / "trials.csv").read_bytes().decode()
    rows = list(csv.DictReader(table.splitlines()))
    assert {row["data.column"] for row in rows} == {"null", "'=1+1", "'@SUM(1)", "' -2+3", f"'+{SPELLED}"}
    assert "0.5" in {row["optim.lr"] for row in rows}
    assert is_inert(table + "".join(capsys.readouterr()))


@pytest.mark.slow
def test_nothing_prints_past_the_escaping():
    files = (ROOT / "raytrainer").rglob("*.py")
    names = ((file.name, node) for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    assert {name for name, node in names if isinstance(node, ast.Name) and node.id == "print"} == set()
