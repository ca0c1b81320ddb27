"""The release's example programs run unchanged."""

import hashlib
import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import raytrainer
from tests.release import support, surface
from tests.release.support import PROGRAMS, assert_matches, curves

RESULTS = json.loads((support.HERE / "results.json").read_text())
HTTP = json.loads((support.HERE / "surface.json").read_text())["http"]


def start(program, *words):
    """Start a program in a new process, which has this one's raytrainer and not the user's package."""
    environment = os.environ | {"PYTHONPATH": str(Path(raytrainer.__file__).parent.parent)}
    line = [sys.executable, str(PROGRAMS / program), *map(str, words)]
    return subprocess.Popen(line, env=environment, stdout=subprocess.PIPE, text=True)


def run(program, *words):
    with start(program, *words) as process:
        try:
            printed, _ = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == 0
    return printed


def run_here(program, *words):
    """Run a program in this process, which saves loading torch."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", [program, *words])
        runpy.run_path(str(PROGRAMS / program), run_name="__main__")
    assert ended.value.code == 0


def test_the_programs_are_the_releases_byte_for_byte():
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in PROGRAMS.glob("*.py")}
    assert found == RESULTS["programs"]


def test_train_py_trains_to_the_recorded_curve(release):
    run_here("train.py", "runs/text/config.yaml", "--run.dir", "again")
    assert_matches(curves("again"), RESULTS["runs"]["text"]["curves"])


@pytest.mark.slow
def test_tune_py_runs_a_sweep_to_the_recorded_curves(release):
    run_here("tune.py", "runs/sweep/config.yaml", "--run.dir", "again")
    recorded = RESULTS["sweep"]["curves"]
    assert_matches({trial: curves(f"again/{trial}") for trial in recorded}, recorded)


@pytest.mark.slow
def test_own_task_py_trains_to_the_recorded_curve(release):
    run("own_task.py", "train", "runs/lookahead/config.yaml", "--run.dir", "again")
    assert_matches(curves("again"), RESULTS["runs"]["lookahead"]["curves"])


def test_the_codec_example_needs_no_more_methods_than_it_shows():
    codec = runpy.run_path(str(PROGRAMS / "my_package.py"))["MyCodec"]()
    assert (codec.layout.level_codes, codec.layout.codebook_size, codec.vocab_size) == ((1, 1), 1024, 2051)


@pytest.mark.ray
def test_own_task_py_resumes_a_stopped_run_on_a_ray_worker(release):
    run("own_task.py", "resume", "runs/lookahead", "--run.workers", 1)
    assert_matches(curves("runs/lookahead"), RESULTS["runs"]["lookahead"]["curves"])


@pytest.mark.ray
def test_serve_py_keeps_its_routes_answers_and_metrics(release, monkeypatch):
    monkeypatch.setenv("RAYTRAINER_API_KEY", "secret")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    with client, start("serve.py", "runs/finetune_chat", "--port", port, "--device", "cpu") as server:
        try:
            assert any(f":{port}" in line for line in server.stdout), "the server did not start"
            open_routes = ["/", "/health", "/docs", "/openapi.json"]
            assert [client.get(route).status_code for route in open_routes] == [200] * 4
            assert client.get("/v1/models").status_code == 401
            client.headers["Authorization"] = "Bearer secret"

            routes = surface.http_schema(client.get("/openapi.json").json())
            for route, fields in HTTP["routes"].items():
                assert set(fields) <= set(routes[route]), route
            assert_matches(client.get("/v1/models").json()["data"], [HTTP["card"]])
            assert_matches(client.get("/v1/models/finetune_chat").json(), HTTP["card"])
            asked, messages = {"max_tokens": 12, "seed": 1}, [{"role": "user", "content": "A dog?"}]
            text = client.post("/v1/completions", json=asked | {"prompt": "The cat"})
            assert_matches(text.json(), HTTP["completion"])
            chat = client.post("/v1/chat/completions", json=asked | {"messages": messages})
            assert_matches(chat.json(), HTTP["chat"])
            assert set(HTTP["metrics"]) <= set(client.get("/metrics").text.splitlines())
        finally:
            server.terminate()
    assert server.returncode == 0
