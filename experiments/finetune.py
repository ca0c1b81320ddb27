"""Fine-tunes a pretrained model, by default with LoRA. It takes the arguments of `raytrainer train`.

    python experiments/finetune.py --data.path chats.jsonl --run.dir runs/mine
    ray job submit -- python experiments/finetune.py --data.path s3://b/chats.jsonl --run.dir s3://b/mine

Name the preset `finetune` first to train every weight, or `dpo` for preferences. Submitting the same job
again goes on from its last checkpoint.
"""

import sys

import raytrainer

PRESET = "lora"
FLAGS: list[str] = []
"""This experiment's own settings, such as ["--lora.rank", "32"]. The command line overrides them."""

if __name__ == "__main__":
    given = sys.argv[1:]
    preset = given.pop(0) if given and not given[0].startswith("-") else PRESET
    sys.exit(raytrainer.main(["train", preset, *FLAGS, *given]))
