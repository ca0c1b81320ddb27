"""The benchmarks that go by name, from local stand-ins that serve made-up records in the makers' shapes."""

import contextlib
import functools
import io
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer.config.outputs import EvalConfig
from raytrainer.errors import UserError
from raytrainer.evaluation.benchmarks import named
from raytrainer.evaluation.benchmarks.items import Item
from raytrainer.evaluation.benchmarks.prompts import load_benchmarks
from tests.storage.hub_server import Repo, stand_in_hub

ARC = {
    "id": "x",
    "question": "Wet?",
    "choices": {"text": ["sand", "rain"], "label": ["1", "2"]},
    "answerKey": "2",
}
HELLASWAG = {
    "activity_label": "Home",
    "ctx_a": "[header] How to nap [title] Lie down. [step] Relax.",
    "ctx_b": "then YOU",
    "endings": ["sleep. [substeps] Snore.", "run."],
    "label": "0",
}
EXPECTED = {
    "ARC-Easy": ("arc_easy", Item("Question: Wet?\nAnswer:", ["sand", "rain"], 1)),
    "piqa": ("piqa", Item("Question: Cut bread\nAnswer:", ["spoon", "knife"], 1)),
    "HellaSwag": (
        "hellaswag",
        Item("Home: How to nap. Lie down. Relax. Then you", ["sleep. Snore.", "run."], 0),
    ),
    "lambada": ("lambada", Item("“Who?” She\nsaid", ["Ann"])),
    "lambada_openai": ("lambada_openai", Item("“Who?” She\nsaid", ["Ann"])),
    "gsm8k": ("gsm8k", Item("Question: 1+1?\nAnswer:", ["#### 2"])),
}


class PinnedRepo(Repo):
    def at(self, revision):
        return self.files


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def makers(tmp_path, monkeypatch):
    """The stand-in for the Hub. The other makers' files lie in `tmp_path`."""
    (tmp_path / "valid.jsonl").write_text(json.dumps({"goal": "Cut bread", "sol1": "spoon", "sol2": "knife"}))
    (tmp_path / "valid-labels.lst").write_text("1\n")
    (tmp_path / "lambada_test.jsonl").write_text(json.dumps({"text": "“Who?” She\nsaid Ann"}) + "\n")
    worked = [{"question": f"{at}+0?", "answer": f"#### {at}"} for at in range(9)]
    repos = {
        named.ARC: {"ARC-Easy/test": [ARC]},
        named.HELLASWAG: {"data/validation": [HELLASWAG]},
        named.GSM8K: {"main/test": [{"question": "1+1?", "answer": "#### 2"}], "main/train": worked},
    }
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with stand_in_hub(tmp_path) as hub, ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        for repo, splits in repos.items():
            files = {f"{stem}-00000-of-00001.parquet": parquet(rows) for stem, rows in splits.items()}
            hub.repos[f"datasets/{repo.name}"] = PinnedRepo(commits=[("", files)])
        for name in ("PIQA", "LAMBADA"):
            monkeypatch.setattr(named, name, f"http://127.0.0.1:{web.server_port}")
        monkeypatch.setenv("RAYTRAINER_CACHE", str(tmp_path / "cache"))
        with contextlib.ExitStack() as stack:
            stack.callback(web.shutdown)
            yield hub


def load(*names):
    return load_benchmarks(EvalConfig(benchmarks=names))


def test_each_is_downloaded_once_and_worded_as_in_the_harness(makers, tmp_path):
    benchmarks = load(*EXPECTED)
    assert [(each.name, *each.items) for each in benchmarks] == list(EXPECTED.values())
    assert [len(each.examples[0]) for each in benchmarks] == [0, 0, 0, 0, 0, 5]
    assert all("+0?" in example.prompt for example in benchmarks[-1].examples[0])

    makers.requests.clear()
    (tmp_path / "valid.jsonl").unlink()
    (tmp_path / "cache/benchmarks/lambada.test.json").write_text('[["cut sh')
    assert load(*EXPECTED) == benchmarks
    assert makers.requests == []


def test_a_failed_download_is_one_line_and_leaves_nothing_in_the_cache(makers, tmp_path):
    (tmp_path / "valid-labels.lst").unlink()
    (tmp_path / "lambada_test.jsonl").write_text("<html>Please log in</html>")
    del makers.repos["datasets/Rowan/hellaswag"]
    for name, why in {
        "piqa": "valid-labels.lst did not deliver it",
        "lambada": "does not hold what it should",
        "hellaswag": "Rowan/hellaswag on the Hub: there is no such",
    }.items():
        with pytest.raises(UserError, match=f"cannot download the benchmark {name}: .*{why}.*as a file"):
            load(name)
    assert list((tmp_path / "cache").glob("benchmarks/*")) == []
