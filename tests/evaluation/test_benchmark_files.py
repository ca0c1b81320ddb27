"""Users' own benchmarks, as they really save them, and how an answer is graded."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer.config.outputs import EvalConfig
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks.grading import grade_likelihoods, grade_text, summarise
from raytrainer.evaluation.benchmarks.items import Item
from raytrainer.evaluation.benchmarks.prompts import load_benchmarks
from raytrainer.evaluation.likelihood import Likelihood
from tests.evaluation.support import word_items, write_items

QUIZ = [Item("Sky?", ["red", "blue", "é, or so"], 1), Item("Ice?", ["cold", "hot"], 0)]
SAME_QUIZ = {
    "quiz.v2.jsonl": '{"query": "Sky?", "choices": ["red", "blue", "é, or so"], "gold": 1}\n\n'
    '{"id": 2, "query": "Ice? ", "choices": [" cold", "hot"], "gold": 0}',
    "quiz.json": '\ufeff[{"Question": "Sky?", "Options": ["red", "blue", "é, or so"], "Answer": "B"},\r\n'
    '{"Question": "Ice?", "Options": ["cold", "hot"], "Answer": "a"}]',
    "quiz.csv": 'query,choices,gold\nSky?,"[""red"", ""blue"", ""é, or so""]",1.0\n'
    "Ice?,\"['cold', 'hot']\",0\n",
    "quiz.excel.csv": "My quiz;;;;\n;;;;\nQuestion;A;B;C;Answer\r\n"
    "Sky?;red;blue ;é, or so;B\r\n;;;;\nIce?;cold;hot;;A",
    "quiz.tsv": "gold\tchoice_2\tchoice_1\tchoice_10\tquery\n"
    "blue\tblue\tred\té, or so\tSky?\ncold\thot\tcold\t\tIce?",
    "quiz.pipes.csv": 'query,choices,gold\nSky?,"red | blue | é, or so",1\nIce?,cold|hot,0',
}
ONE = '{"query": "Q", "choices": ["a", "b"], "gold": 0}\n'
FAULTS = [
    ("a.jsonl", "", "holds no items"),
    ("a.jsonl", '{"text": "a"}', "has the fields text; a benchmark needs query, choices and gold"),
    ("a.jsonl", ONE + '{"query": "Q", "choices"\n' + ONE, "line 2: not valid JSON"),
    ("a.jsonl", ONE + '{"query": "Q", "choices": ["a", "b"]}', "line 2: gold is missing"),
    ("a.jsonl", ONE + ONE.replace("0", "2"), "line 2: gold is 2, which names none of the 2 choices"),
    ("a.jsonl", ONE.replace("0", "-1"), "gold is -1"),
    ("a.jsonl", ONE.replace("0", "true"), "gold is True"),
    ("a.jsonl", ONE.replace(', "b"', ""), "choices takes two or more"),
    ("a.jsonl", ONE.replace('"b"', '" "'), "a choice takes text that is not empty"),
    ("a.jsonl", ONE.replace('"b"', '"\\ud800"'), "surrogate"),
    ("a.jsonl", ONE + '"words"', "line 2: an item is an object"),
    ("a.csv", "query,choices,gold\n0+1?,1|0,1", "may be a choice's place or another choice's text"),
    ("a.jsonl", '{"question": "1+1?", "choices": [1, 2, 3], "answer": 2}', "may be a choice's place"),
    ("a.csv", "query,A,B,C,gold\nQ,x,,z,C", "line 2: b is missing"),
    ("a.csv", "question,answer,Answer\nQ,x,y", "two columns named answer"),
    ("a.csv", "question,answer\nQ,a\nWhy, then,b", "line 3: the row has 3 cells"),
    ("a.csv", "question,answer\nCafé?,yes".encode("cp1252"), "line 2, is not UTF-8; save it as UTF-8$"),
    ("a.txt", "question,answer\nQ,a", "give a table's file the ending .csv"),
    (".jsonl", ONE, "needs a name of its own"),
]


def load(*sources, **keys):
    return load_benchmarks(EvalConfig(benchmarks=tuple(map(str, sources)), **keys))


@pytest.mark.parametrize("name", [*SAME_QUIZ, "quiz.parquet"])
def test_a_quiz_is_the_same_however_it_is_saved(tmp_path, name):
    if name in SAME_QUIZ:
        (tmp_path / name).write_bytes(SAME_QUIZ[name].encode())
    else:
        pq.write_table(pa.table(list(zip(*QUIZ, strict=True)), ["query", "choices", "gold"]), tmp_path / name)
    (benchmark,) = load(tmp_path / name)
    assert (benchmark.name, benchmark.kind, benchmark.items) == ("quiz", "multiple_choice", QUIZ)


@pytest.mark.parametrize(("name", "content", "message"), FAULTS)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_what_is_no_benchmark_is_refused_and_what_looks_amiss_is_said(tmp_path, caplog):
    (file := tmp_path / "a.csv").write_text(
        "query,choices,gold,passage\n" + "Q,x|y|z,1,P\nQ,x|y|z,2,P\n" * 10
    )
    for sources, message in {
        ("helaswag",): "did you mean hellaswag",
        (tmp_path,): "is a folder",
        (file, tmp_path / "a.jsonl"): "a name of its own",
    }.items():
        with pytest.raises(UserError, match=message):
            load(*sources)
    load(file)
    assert "no gold is 0" in caplog.text and "not shown the fields passage" in caplog.text


def test_examples_come_from_the_whole_file_and_never_give_the_answer_away(tmp_path):
    file = write_items(tmp_path / "a.jsonl", word_items(4) * 3)
    (whole,), (first,) = (load(file, benchmark_shots=5, benchmark_limit=limit) for limit in (None, 2))
    assert first.examples == whole.examples[:2]
    assert all(
        len(shown) == 5 and item not in shown for item, shown in zip(whole.items, whole.examples, strict=True)
    )
    with pytest.raises(UserError, match="only 9 items to show"):
        load(file, benchmark_shots=10)


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            "1200",
            [" 3 x 400 = $1,200.00.", "1200\n", "7 #### 1200, not 5"],
            ["1200 or 5", "12000", "-1200", ""],
        ),
        ("-0.5", ["It is -.5", "\N{MINUS SIGN}0.50"], ["1-0.5", "0.5"]),
        ("Paris", [" paris.", "\nPARIS\nand more"], ["Paris, Texas", "It is Paris", ""]),
    ],
)
def test_a_number_is_matched_by_value_and_words_exactly(answer, right, wrong):
    grades = [grade_text(Item("Q", ["other", answer]), text)["accuracy"] for text in right + wrong]
    assert grades == [1] * len(right) + [0] * len(wrong)


def test_a_worked_answer_is_also_graded_in_both_ways_of_the_harness():
    item = Item("Q", ["2 x 9 = 18\n#### 18"])
    expected = {
        "#### 18": (1, 1, 1),
        "So $18.": (1, 0, 1),
        "So 18.0": (1, 0, 0),
        "#### 18 in 2 days": (1, 1, 0),
    }
    for text, grades in expected.items():
        found = grade_text(item, text)
        assert (found["accuracy"], found["strict_match"], found["flexible_extract"]) == grades


def test_the_metrics_are_those_worked_out_by_hand():
    found = [[-4, -5, -6], [-3, -2.5]]  # per character -1.33, -1.25, -0.75 and -0.75, -0.83
    results = [
        grade_likelihoods("multiple_choice", item, [Likelihood(value, False) for value in values])
        for item, values in zip(QUIZ, found, strict=True)
    ]
    assert summarise("multiple_choice", QUIZ, results) == pytest.approx(
        {"accuracy": 0, "accuracy_stderr": 0, "accuracy_norm": 0.5, "accuracy_norm_stderr": 0.5}
        | {"chance": (1 / 3 + 1 / 2) / 2, "items": 2}
    )
    broken = grade_likelihoods("multiple_choice", QUIZ[1], [Likelihood(math.nan, False)] * 2)
    assert math.isnan(summarise("multiple_choice", QUIZ[1:], [broken])["accuracy"])
