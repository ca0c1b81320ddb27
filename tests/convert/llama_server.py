"""Real llama.cpp: its server on loopback and its perplexity tool. And real Ollama."""

import contextlib
import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx
import torch
import torch.nn.functional as F

from tests.support import unavailable

_THREADS = ["--threads", "1", "--threads-batch", "1", "--no-warmup", "--fit", "off"]


def program(name):
    """On the PATH, or where .ci/run puts it. In one folder, Ollama would load llama.cpp's libraries."""
    home = "ollama" if name == "ollama" else "llama.cpp"
    return (
        shutil.which(name)
        or shutil.which(name, path=f"{sys.prefix}/{home}/bin")
        or unavailable(f"{name} is not installed")
    )


@contextlib.contextmanager
def serving(folder, *flags):
    """Yield a function that posts JSON to llama-server, which runs the export in `folder`."""
    port = _free_port()
    command = [program("llama-server"), "--model", folder / "model.gguf", "--ctx-size", "256", *_THREADS]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--parallel", "1", *flags]
    with _server(command, port, "/health", folder.parent / "llama-server.log") as post:
        yield post


@contextlib.contextmanager
def ollama_serving(folder):
    """Yield a function that posts JSON to an Ollama of its own, which has the export as `tiny`."""
    port = _free_port()
    env = {"HOME": str(folder.parent), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _server([program("ollama"), "serve"], port, "/", folder.parent / "ollama.log", env) as post:
        create = [program("ollama"), "create", "tiny", "--file", folder / "Modelfile"]
        subprocess.run(create, env=env, check=True, capture_output=True)
        yield functools.partial(post, model="tiny", stream=False, options={"num_predict": 1, "num_thread": 1})


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _server(command, port, health, log, env=None):
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=env, start_new_session=True) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):

        def post(route, **body):
            response = client.post(route, json=body)
            assert response.is_success, response.text
            return response.json()

        try:
            while not _answers(client, health):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                time.sleep(0.02)
            yield post
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGKILL)  # Ollama runs the model in a child


def _answers(client, route):
    try:
        return client.get(route).is_success
    except httpx.TransportError:
        return False


def greedy(post, ids, count, **options):
    return post("/completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True, **options)[
        "tokens"
    ]


def perplexity(folder, text_file, context, chunks):
    """Over the later half of each of the first `chunks` windows, which is what the tool scores."""
    command = [program("llama-perplexity"), "--model", folder / "model.gguf", "--file", text_file, *_THREADS]
    command += [
        "--ctx-size",
        str(context),
        "--batch-size",
        str(context),
        "--chunks",
        str(chunks),
        "--no-escape",
    ]
    said = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", said.stdout + said.stderr)[1])


@torch.no_grad()
def our_perplexity(model, ids, context, chunks):
    """As `perplexity` scores them, for a tokenizer without a BOS token."""
    windows = torch.as_tensor(ids[: context * chunks]).long().view(chunks, 1, context)
    losses = [
        F.cross_entropy(model.logits({"inputs": window})[0, context // 2 : -1], window[0, context // 2 + 1 :])
        for window in windows
    ]
    return torch.stack(losses).mean().exp().item()
