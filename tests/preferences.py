"""Made-up preference pairs, a tiny chat model to tune on them, and the config of such a run."""

import json
import random

import raytrainer
from raytrainer.config import Config, resolve_defaults
from raytrainer.model.architecture import Architecture
from raytrainer.model.io import StoredModel
from raytrainer.model.transformer import Transformer
from raytrainer.storage import Folder
from raytrainer.tokenizers.subword import SubwordTokenizer
from tests.support import made_up_text

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LLAMA = {
    "layers": 2,
    "width": 32,
    "heads": 4,
    "kv_heads": 2,
    "mlp": "swiglu",
    "start": "gpt2",
    "context": 128,
}
LLAMA |= {"qk_norm": False, "token_shift": False, "tied": True}
SHORT = {
    "run": {"workers": 0, "threads": 1, "device": "cpu"},
    "model.context": 128,
    "train": {"steps": 6, "batch_size": 3, "precision": "float32"},
    "eval.every": 3,
    "optim.lr": 3e-3,
    "sample.count": 0,
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def made_up_pairs(count, seed=0):
    """The polite answer is the chosen one. Some begin alike, and their lengths differ."""
    draw, lines = random.Random(seed), made_up_text(60 * count, seed).splitlines()
    for number, line in enumerate(lines[:count]):
        start = draw.choice(["", "Well, ", line[:9]])
        yield {
            "prompt": [user(f"{number}: {line}")],
            "chosen": [assistant(start + "yes please" + "!" * draw.randrange(3))],
            "rejected": [assistant(start + "go away" + " now" * draw.randrange(3))],
        }


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_base(folder, seed=0, **keys):
    tokenizer = SubwordTokenizer.train([made_up_text(2000) + "user: assistant: yes please go away now"], 320)
    config = resolve_defaults(Config().with_values({"model": LLAMA | keys}))
    (model := Transformer(Architecture.from_config(config, tokenizer.vocab_size))).initialize(seed)
    StoredModel(config, tokenizer.with_chat_template(TEMPLATE), model.weights(), 0).write(Folder.at(folder))
    return folder


def furnish(home):
    """Put a model in `base`, and pairs in `pairs.jsonl`."""
    write_base(home / "base")
    write_records(home / "pairs.jsonl", made_up_pairs(120))
    return home


def tiny_dpo(home, run, values=None):
    """The preset on the contents of `home`. It tunes in full, unless `values` give lora.rank."""
    located = {
        "init.model": home / "base",
        "data.path": home / "pairs.jsonl",
        "run.dir": run,
        "lora.rank": None,
    }
    return raytrainer.load_config("dpo", SHORT | located).with_values(values or {})
