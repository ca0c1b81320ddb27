"""Real llama.cpp: its server on loopback, and its perplexity tool."""

import contextlib
import re
import shutil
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
    """On the PATH, or where .ci/run puts it."""
    return (
        shutil.which(name)
        or shutil.which(name, path=f"{sys.prefix}/llama.cpp/bin")
        or unavailable("llama.cpp is not installed")
    )


@contextlib.contextmanager
def serving(folder, *flags):
    """Yield a function that posts JSON to llama-server, which runs the export in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program("llama-server"), "--model", folder / "model.gguf", "--ctx-size", "256", *_THREADS]
    command += ["--host", "127.0.0.1", "--port", str(port), "--offline", "--parallel", "1", *flags]
    log = folder.parent / "llama-server.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, verify=False
        ) as client,
    ):

        def post(route, **body):
            response = client.post(route, json=body)
            assert response.is_success, response.text
            return response.json()

        try:
            while not _is_healthy(client):
                assert server.poll() is None, log.read_text(errors="replace")[-2000:]
                time.sleep(0.02)
            yield post
        finally:
            server.kill()


def _is_healthy(client):
    try:
        return client.get("/health").is_success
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
