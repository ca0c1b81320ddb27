"""Prints what `raytrainer train lora --dry-run` estimates for a model of Llama 3.1 8B's shape on one GPU.

    python benchmarks/lora_estimate.py

It measures nothing, and needs neither a GPU nor the model: a dry run reads only config.json and the
tokenizer, and this script writes stand-ins of the same sizes.
"""

import json
import tempfile
from pathlib import Path

import raytrainer
from raytrainer.api.dry_run import dry_run
from raytrainer.tokenizers.portable import portable_files
from raytrainer.tokenizers.text import CharTokenizer

LLAMA_8B = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "vocab_size": 128256,
}
SETTINGS = [(2048, 1, False), (2048, 2, True), (2048, 4, False), (8192, 4, True)]
"""The context, the windows of a micro-batch, and whether blocks are recomputed."""


def write_stand_in(folder: Path) -> None:
    characters = "a" + "".join(chr(0x10000 + number) for number in range(LLAMA_8B["vocab_size"] - 2))
    for name, content in portable_files(CharTokenizer(characters), 2048).items():
        (folder / name).write_bytes(content)
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_stand_in(Path(folder))
        for context, windows, recomputed in SETTINGS:
            train = {"batch_size": 8, "micro_batch_size": windows, "activation_checkpointing": recomputed}
            keys = {
                "init.model": folder,
                "run.device": "cuda",
                "data.random": 10**7,
                "model.context": context,
            }
            print(f"context {context}, {train}")
            print(
                dry_run(raytrainer.load_config("lora", keys | {"train": train | {"steps": 100}})), end="\n\n"
            )


if __name__ == "__main__":
    main()
