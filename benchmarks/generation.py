"""Decoding speed beside llama.cpp and others at equal threads, int8's perplexity, and the prefix cache.

    python -m benchmarks.generation TEXT_FILE [--model NAME] [--threads 2] [--peers llama.cpp transformers]

The contenders take turns, round after round, so that a busy machine slows them alike. llama.cpp is timed by
its own llama-batched-bench, on a GGUF export of the model. Put one on the PATH that was built for this CPU:
conda-forge's uses no AVX. The other peers need the `bench` extra.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import raytrainer
from benchmarks.turns import ratio, spread
from raytrainer.generation.engine import Engine
from raytrainer.generation.mkldnn_linear import pack_for_batches
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt
from tests.convert.llama_server import program

Ids = list[list[int]]
SHORT_PROMPT, LONG_PROMPT, WINDOW = 16, 400, 256
PAIRS = [
    ("float32", "llama.cpp F32"),
    ("float32", "transformers"),
    ("int8", "llama.cpp Q8_0"),
    ("int8", "CTranslate2 int8"),
]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def greedy(ids: list[int], tokens: int) -> GenerationRequest:
    return GenerationRequest(Prompt(ids, tokens), Sampler(temperature=0))


class Ours:
    def __init__(self, name: str, quantize: str | None) -> None:
        self.model = raytrainer.load(name, "cpu", quantize)
        pack_for_batches(self.model.transformer)  # as the server does
        self.engine = Engine(self.model.transformer)

    def seconds(self, prompts: Ids, tokens: int) -> float:
        """Of writing `tokens` more for each prompt once it is read, or with none, of reading the prompts."""
        requests = [greedy(ids, 2 * tokens + 1) for ids in prompts]
        engine = self.engine if tokens else Engine(self.model.transformer)  # a new one has no prefix cached
        engine.waiting.extend(requests)
        began = time.perf_counter()
        while not all(request.generated_count for request in requests):
            engine.step()
        reading, writing = time.perf_counter() - began, timed(lambda: [engine.step() for _ in range(tokens)])
        for request in requests:
            request.end("cancelled")
        return writing if tokens else reading

    def logprobs(self, windows: Ids) -> list[float]:
        requests = [
            GenerationRequest(Prompt(ids, 0), Sampler(), top_scores=0, score_prompt=True) for ids in windows
        ]
        Engine.for_requests(self.model.transformer, requests).run()
        return [score.logprob for request in requests for score in request.scores.values()]


class LlamaCpp:
    def __init__(self, name: str, threads: int, folder: Path, **precision: Any) -> None:
        file = Path(raytrainer.export(name, folder, "gguf", **precision)) / "model.gguf"
        self.command = [program("llama-batched-bench"), "--model", file, "-t", threads, "-tb", threads]

    def seconds(self, prompts: Ids, tokens: int) -> float:
        shape = ["-npl", len(prompts), "-npp", len(prompts[0]), "-ntg", tokens or 1, "-c", 4096]
        command = [*self.command, *shape, "--fit", "off", "--output-format", "jsonl"]
        environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}  # ours
        said = subprocess.check_output(
            list(map(str, command)), stderr=subprocess.DEVNULL, text=True, env=environment
        )
        (line,) = (line for line in said.splitlines() if line.startswith("{"))
        return json.loads(line)["t_tg" if tokens else "t_pp"]


class Library:
    """A peer that generates in one call, so that the prompts' time is measured apart and taken off."""

    def generate(self, prompts: Ids, tokens: int) -> None:
        raise NotImplementedError

    def seconds(self, prompts: Ids, tokens: int) -> float:
        reading = timed(lambda: self.generate(prompts, 1))
        return timed(lambda: self.generate(prompts, tokens + 1)) - reading if tokens else reading


class Transformers(Library):
    def __init__(self, name: str) -> None:
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    @torch.inference_mode()
    def generate(self, prompts: Ids, tokens: int) -> None:
        ids, options = torch.tensor(prompts), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        written = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options
        )
        assert written.shape[1] == ids.shape[1] + tokens


class CTranslate2(Library):
    def __init__(self, name: str, threads: int, folder: Path) -> None:
        import ctranslate2
        import transformers

        self.spell = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="int8")
        self.model = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)

    def generate(self, prompts: Ids, tokens: int) -> None:
        options = {"min_length": tokens, "max_length": tokens, "include_prompt_in_result": False}
        results = self.model.generate_batch([self.spell(ids) for ids in prompts], **options)
        assert all(len(result.sequences_ids[0]) == tokens for result in results)

    def logprobs(self, windows: Ids) -> list[float]:
        scored = self.model.score_batch([self.spell(ids) for ids in windows], max_batch_size=1)
        return [logprob for result in scored for logprob in result.log_probs]


def compare_speed(contenders: Mapping[str, Any], ids: list[int], args: argparse.Namespace) -> None:
    short = [ids[at : at + SHORT_PROMPT] for at in range(0, 16 * SHORT_PROMPT, SHORT_PROMPT)]
    for contender in contenders.values():
        for streams in (1, 16):  # long enough for ours to record its step, as a server has
            contender.seconds(short[:streams], 10)
    for title, prompts, tokens in (
        ("1 stream", short[:1], args.tokens),
        ("16 streams", short, args.tokens // 4),
        (f"a prompt of {LONG_PROMPT}", [ids[:LONG_PROMPT]], 0),
        ("1 stream after 1,000 tokens", [ids[:1000]], args.tokens),
    ):
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(args.rounds):
            for name, contender in contenders.items():
                rates[name].append(
                    (tokens * len(prompts) or LONG_PROMPT) / contender.seconds(prompts, tokens)
                )
        print(f"{title}, {args.threads} threads: tokens/s, the median and the range")
        for name, rounds in rates.items():
            print(f"  {name:18}{spread(rounds, 1)}")
        for ours, theirs in PAIRS:
            if {ours, theirs} <= rates.keys():
                print(f"  {ours} / {theirs}: {ratio(rates[ours], rates[theirs])}", flush=True)


def compare_perplexity(contenders: Mapping[str, Any], ids: list[int], args: argparse.Namespace) -> None:
    windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - WINDOW + 1, WINDOW)][: args.windows]
    perplexities = {}
    for name, contender in contenders.items():
        if hasattr(contender, "logprobs"):
            logprobs = contender.logprobs(windows)
            perplexities[name] = perplexity = math.exp(-statistics.fmean(logprobs))
            change = perplexity / next(iter(perplexities.values())) - 1
            print(
                f"perplexity of {name} on {len(logprobs)} tokens: {perplexity:.2f} ({change:+.2%})",
                flush=True,
            )


def compare_prefix(contenders: Mapping[str, Any], ids: list[int], args: argparse.Namespace) -> None:
    """The time to the first token after an earlier request with the same start, and on a new engine."""
    model = contenders["int8"].model

    def first_token(engine: Engine, prompt: list[int], tokens: int) -> tuple[float, GenerationRequest]:
        engine.add(request := greedy(prompt, tokens))
        began = time.perf_counter()
        while not request.generated_count:
            engine.step()
        seconds = time.perf_counter() - began
        engine.run()
        return seconds, request

    # What the earlier request was given and wrote, and what the next one adds: a question or a turn.
    cases = {
        "the same 1,000-token system prompt": (1020, 1, 1000),
        "the tenth turn of a chat": (660, 60, 720),
    }
    for title, (given, written, shared) in cases.items():
        cold, warm, same = [], [], []
        for _ in range(args.rounds):
            used, new = (Engine(model.transformer, 1, model.context) for _ in "ab")
            prompt = first_token(used, ids[:given], written)[1].tokens[:shared] + ids[-20:]
            (soon, reused), (late, read) = first_token(used, prompt, 32), first_token(new, prompt, 32)
            warm.append(soon), cold.append(late), same.append(reused.tokens == read.tokens)
        print(
            f"{title}, int8: {reused.cached_tokens} of {len(prompt)} tokens cached, the first token after "
            f"{spread(warm, 3)} s and not {spread(cold, 2)}: {ratio(cold, warm, 1)} times sooner; "
            f"the same text: {all(same)}",
            flush=True,
        )


def main() -> None:
    parts = {"speed": compare_speed, "perplexity": compare_perplexity, "prefix": compare_prefix}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="its last tenth gives the prompts and the perplexity")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    peers = ["llama.cpp", "transformers", "ctranslate2"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers[:1])
    parser.add_argument("--only-int8", action="store_true", help="leave out float32, ours and llama.cpp's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=64, help="for one stream, and a quarter for each of 16")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, for the perplexity")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as scratch:
        name, threads, folder = args.model, args.threads, Path(scratch)
        contenders: dict[str, Any] = {} if args.only_int8 else {"float32": Ours(name, None)}
        contenders["int8"] = Ours(name, "int8")
        text = args.text.read_text(encoding="utf-8")
        ids = contenders["int8"].model.tokenizer.encode(text[-len(text) // 10 :]).tolist()
        if len(ids) < 16 * WINDOW:
            parser.error(f"the last tenth of {args.text} must have at least {16 * WINDOW} tokens")
        if "llama.cpp" in args.peers:
            contenders["llama.cpp Q8_0"] = LlamaCpp(name, threads, folder / "q8_0", quantize="q8_0")
        if "llama.cpp" in args.peers and not args.only_int8:
            contenders["llama.cpp F32"] = LlamaCpp(name, threads, folder / "f32", dtype="float32")
        if "transformers" in args.peers:
            contenders["transformers"] = Transformers(name)
        if "ctranslate2" in args.peers:
            contenders["CTranslate2 int8"] = CTranslate2(name, threads, folder / "ctranslate2")
        for part in args.parts:
            parts[part](contenders, ids, args)


if __name__ == "__main__":
    main()
