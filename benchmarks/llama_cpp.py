"""How closely llama.cpp follows raytrainer on GGUF exports of real models: ids, greedy text and perplexity.

python -m benchmarks.llama_cpp TEXT_FILE [MODEL ...]
"""

import sys
import tempfile
from pathlib import Path

import torch

import raytrainer
from tests.convert.llama_server import greedy, our_perplexity, perplexity, serving

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m")
PROMPT, NEW_TOKENS = "In 1859, on the road between London and Dover, a coach", 48
CONTEXT, CHUNKS, CHARACTERS = 256, 4, 20_000


@torch.no_grad()
def compare(name: str, text: str, scratch: Path) -> None:
    model = raytrainer.load(name, device="cpu", context=CONTEXT)
    tokenizer, transformer = model.tokenizer, model.transformer
    ids, prompt = tokenizer.encode(text).tolist(), tokenizer.encode(PROMPT).tolist()
    (scratch / "text.txt").write_text(text, "utf-8")
    ours = our_perplexity(transformer, ids, CONTEXT, CHUNKS)
    print(f"{name}: perplexity {ours:.2f} in float32", flush=True)
    for quantize in ("f16", "q8_0", "q4_0"):
        folder = Path(raytrainer.export(name, scratch / quantize, "gguf", quantize=quantize))
        theirs = perplexity(folder, scratch / "text.txt", CONTEXT, CHUNKS)
        size = (folder / "model.gguf").stat().st_size
        print(f"  {quantize}: {size / 1e6:.0f} MB, perplexity {theirs / ours - 1:+.2%}", flush=True)
    with serving(scratch / "f16") as post:
        same_ids = post("/tokenize", content=text)["tokens"] == ids
        drawn = greedy(post, prompt, NEW_TOKENS)
    expected = transformer.logits({"inputs": torch.tensor([prompt + drawn[:-1]])})[0, len(prompt) - 1 :]
    agreeing = (expected.argmax(-1) == torch.tensor(drawn)).sum()
    print(f"  f16: same {len(ids):,} ids: {same_ids}; greedy {agreeing}/{len(drawn)} equal", flush=True)


if __name__ == "__main__":
    start = Path(sys.argv[1]).read_text("utf-8")[:CHARACTERS]
    for model_name in sys.argv[2:] or MODELS:
        with tempfile.TemporaryDirectory() as folder_name:
            compare(model_name, start, Path(folder_name))
