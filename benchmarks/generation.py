"""Generation speed and int8 quality against transformers and CTranslate2, side by side at equal threads.

    python benchmarks/generation.py TEXT_FILE [--model openai-community/gpt2] [--threads 1]

Needs the `bench` extra. Everyone continues the same prompts greedily for the same number of tokens.
The contenders take turns, round after round, so that a busy machine slows them alike.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ctranslate2
import torch
import transformers

import raytrainer
from raytrainer.generation.engine import Engine
from raytrainer.generation.mkldnn_linear import pack_for_batches
from raytrainer.generation.request import GenerationRequest
from raytrainer.generation.sampling import Sampler
from raytrainer.tasks.base import Prompt

Ids = list[list[int]]
PROMPT_TOKENS, WINDOW = 16, 256


class Ours:
    def __init__(self, name: str, quantize: str | None) -> None:
        self.model = raytrainer.load(name, "cpu", quantize)
        pack_for_batches(self.model.transformer)  # as the server does
        self.engine = Engine(self.model.transformer, context=WINDOW)

    def generate(self, prompts: Ids, tokens: int) -> Ids:
        jobs = self._run([GenerationRequest(Prompt(ids, tokens), Sampler(temperature=0)) for ids in prompts])
        return [job.generated for job in jobs]

    def logprobs(self, windows: Ids) -> list[float]:
        jobs = self._run(
            [GenerationRequest(Prompt(ids, 0), Sampler(), top_scores=0, score_prompt=True) for ids in windows]
        )
        return [score.logprob for job in jobs for score in job.scores.values()]

    def _run(self, jobs: list[GenerationRequest]) -> list[GenerationRequest]:
        for job in jobs:
            self.engine.add(job)
        self.engine.run()
        return jobs


class Transformers:
    def __init__(self, name: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    @torch.inference_mode()
    def generate(self, prompts: Ids, tokens: int) -> Ids:
        ids = torch.tensor(prompts)
        options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        written = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options
        )
        return written[:, ids.shape[1] :].tolist()


class CTranslate2:
    def __init__(self, name: str, threads: int, kind: str) -> None:
        self.spell = transformers.AutoTokenizer.from_pretrained(name).convert_ids_to_tokens
        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(name).convert(folder, quantization=kind, force=True)
            self.model = ctranslate2.Generator(folder, compute_type=kind, intra_threads=threads)

    def generate(self, prompts: Ids, tokens: int) -> Ids:
        spelled = [self.spell(ids) for ids in prompts]
        options = {"min_length": tokens, "max_length": tokens, "include_prompt_in_result": False}
        return [result.sequences_ids[0] for result in self.model.generate_batch(spelled, **options)]

    def logprobs(self, windows: Ids) -> list[float]:
        scored = self.model.score_batch([self.spell(ids) for ids in windows], max_batch_size=1)
        return [logprob for result in scored for logprob in result.log_probs]


def tokens_per_second(generate: Callable[[Ids, int], Ids], prompts: Ids, tokens: int) -> float:
    started = time.perf_counter()
    written = generate(prompts, tokens)
    seconds = time.perf_counter() - started
    assert [len(ids) for ids in written] == [tokens] * len(prompts)
    return tokens * len(prompts) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="its last tenth gives the prompts and the perplexity")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64, help="generated for each stream")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, for the perplexity")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    plain = Ours(args.model, None)
    scored = {
        "raytrainer": plain,
        "raytrainer int8": Ours(args.model, "int8"),
        "CTranslate2 int8": CTranslate2(args.model, args.threads, "int8"),
    }
    contenders = {"transformers": Transformers(args.model), **scored}
    text = args.text.read_text(encoding="utf-8")
    ids = plain.model.tokenizer.encode(text[-len(text) // 10 :]).tolist()
    windows = [ids[at : at + WINDOW] for at in range(0, len(ids) - WINDOW + 1, WINDOW)]
    if len(windows) < 16:
        parser.error(f"the last tenth of {args.text} must have at least {16 * WINDOW} tokens")

    for streams in (1, 16) if args.rounds else ():
        prompts = [window[:PROMPT_TOKENS] for window in windows[:streams]]
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for contender in contenders.values():
            contender.generate(prompts, 2)
        for _ in range(args.rounds):
            for name, contender in contenders.items():
                rates[name].append(tokens_per_second(contender.generate, prompts, args.tokens))
        print(f"streams: {streams}, threads: {args.threads}; tokens/s, median and each round")
        for name, rounds in rates.items():
            print(f"  {name:18}{statistics.median(rounds):7.1f}   {[round(rate, 1) for rate in rounds]}")
        for ours, theirs in (("raytrainer", "transformers"), ("raytrainer int8", "CTranslate2 int8")):
            ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))
            print(f"  {ours} / {theirs}: {ratio:.2f}", flush=True)

    # In float32 it must agree with us, which shows that its int8 figure is not the fault of this script.
    scored["CTranslate2"] = CTranslate2(args.model, args.threads, "float32")
    perplexities = {}
    for name, contender in scored.items() if args.windows else ():
        logprobs = contender.logprobs(windows[: args.windows])
        perplexities[name] = perplexity = math.exp(-statistics.fmean(logprobs))
        change = perplexity / perplexities["raytrainer"] - 1
        print(f"perplexity of {name} on {len(logprobs)} tokens: {perplexity:.2f} ({change:+.2%})", flush=True)


if __name__ == "__main__":
    main()
