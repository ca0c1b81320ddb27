"""Made-up benchmarks about the sentences of `made_up_text`, and their scores worked out the slow way."""

import json
import random

import torch

from raytrainer.tokenizers.text import ByteTokenizer
from tests.generation.models import tiny_task

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SUBJECTS = ["The cat", "A dog", "My friend", "The old king", "Every child"]
VERBS = ["sees", "likes", "follows", "remembers", "paints"]


def chat_task():
    return tiny_task(ByteTokenizer().with_chat_template(TEMPLATE))


def choice_items(count):
    """A model of `made_up_text` learns them: only the right choice, the longest, is spelled as there."""
    draw, items = random.Random(0), []
    for _ in range(count):
        choices = draw.sample(["the moon.", "teh mnx.", "eht xnm."][: draw.choice([2, 3])], k=2)
        choices += [] if "the moon." in choices else ["the moon."]
        query = f"{draw.choice(SUBJECTS)} {draw.choice(VERBS)}"
        items.append({"query": query, "choices": choices, "gold": choices.index("the moon.")})
    return items


def word_items(count):
    return [
        {"context": f"{SUBJECTS[at % 5]} {VERBS[at // 5 % 5]} a red", "continuation": ["boat", "bus"][at % 2]}
        for at in range(count)
    ]


def sum_items(count):
    return [{"question": f"{at} + 1?", "answer": f"It is {at + 1}.\n#### {at + 1}"} for at in range(count)]


def write_items(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items))
    return str(path)


def read_items(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@torch.no_grad()
def plain_log_probs(model, ids):
    """(len(ids) - 1, V): what follows each id but the last, from one plain pass."""
    return model.logits({"inputs": torch.tensor([list(ids[:-1])])})[0].log_softmax(-1)


def plain_log_prob(model, ids, scored):
    """Of the last `scored` ids."""
    table = plain_log_probs(model, ids)
    return sum(table[at - 1, ids[at]].item() for at in range(len(ids) - scored, len(ids)))
