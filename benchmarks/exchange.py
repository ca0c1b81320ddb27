"""How closely imported and exported models follow transformers.

python benchmarks/exchange.py [MODEL ...]
"""

import sys
import tempfile
from typing import Any

import torch
import transformers

import raytrainer
from raytrainer.convert.loading import read_model
from raytrainer.model.transformer import Transformer

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m")
PROMPT, NEW_TOKENS = "In 1859, on the road between London and Dover, a coach", 48


@torch.no_grad()
def compare(name: str, exported: str) -> None:
    stored = read_model(name)
    ours = Transformer(stored.architecture).eval()
    ours.load_weights(stored.weights)
    for direction, source in (("imported", name), ("exported", exported)):
        theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt")
        ids = theirs.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)
        logits, expected = (
            ours.logits({"inputs": ids}),
            theirs(ids).logits[..., : stored.tokenizer.vocab_size],
        )
        agreeing = (logits.argmax(-1)[:, :-1] == ids[:, 1:])[:, -NEW_TOKENS:].sum()
        error = (logits - expected).abs().max() / expected.abs().max()
        print(f"{name} {direction}: logit error {error:.1e} of scale, greedy {agreeing}/{NEW_TOKENS} equal")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for model in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            compare(model, raytrainer.export(model, folder, format="hf"))
