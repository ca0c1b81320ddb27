"""A music model against counts, by level, on the same held-out tokens.

    python benchmarks/music_counts.py RUN

Counts come from the training split. A bigram is given the code before it: that of its own level, or the
token just before, whichever predicts better. Each is mixed with the unigram, at the weight that suits the
held-out tracks best, which flatters the counts. The last column also mixes in "the level's last code again".
"""

import argparse
import itertools

import numpy as np

import raytrainer
from raytrainer.convert.loading import read_model
from raytrainer.data.corpus import Corpus
from raytrainer.data.mixture import open_data
from raytrainer.tokenizers.codec import CodecLayout

_WEIGHTS = np.linspace(0, 1, 41)[:-1]
_PSEUDO_COUNTS = (0.1, 1, 10, 30, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    run = parser.parse_args().run
    stored = read_model(run)
    corpus, layout = open_data(stored.config.data, stored.tokenizer), stored.tokenizer.layout
    scores = raytrainer.evaluate(run, windows=0)
    seen, new = (codes_of(corpus, split, layout) for split in ("train", "val"))

    print("nats a token   model  unigram   bigram  bigram and repeat")
    rows = [
        [scores[f"val/loss_level_{level}"], *count_losses(seen, new, level, layout)]
        for level in range(layout.levels)
    ]
    named = {f"level {level}": row for level, row in enumerate(rows)}
    for name, row in (named | {"all": np.average(rows, axis=0, weights=layout.level_codes)}).items():
        print(f"{name:<11}" + "".join(f"{loss:9.3f}" for loss in row))


def codes_of(corpus: Corpus, split: str, layout: CodecLayout) -> np.ndarray:
    stream = corpus.stream(split)
    tracks = np.split(stream.read(np.array([0]), len(stream))[0], stream.document_starts()[1:])
    return np.concatenate([layout.unflatten(track) for track in tracks])


def count_losses(seen: np.ndarray, new: np.ndarray, level: int, layout: CodecLayout) -> list[float]:
    size, columns = layout.codebook_size, layout.column_levels == level

    def with_contexts(codes: np.ndarray) -> list[np.ndarray]:
        own = codes[:, columns].ravel()
        tokens = codes + layout.column_levels * size
        return [own, np.roll(own, 1), np.roll(tokens, 1)[:, columns].ravel()]

    (counted, *counted_contexts), (scored, *contexts) = with_contexts(seen), with_contexts(new)
    counts = np.bincount(counted, minlength=size)
    unigram = max(
        ((counts + extra) / (counts + extra).sum() for extra in _PSEUDO_COUNTS),
        key=lambda chances: np.log(chances[scored]).mean(),
    )
    mixtures = []
    for counted_context, context in zip(counted_contexts, contexts, strict=True):
        pairs = np.zeros((layout.levels * size, size))
        np.add.at(pairs, (counted_context, counted), 1)
        together, alone = pairs[context, scored], pairs.sum(1)[context]
        for extra, weight in itertools.product(_PSEUDO_COUNTS, 1 - _WEIGHTS):
            bigram = (together + extra * unigram[scored]) / (alone + extra)
            mixtures.append(weight * bigram + (1 - weight) * unigram[scored])
    bigram, repeats = min(mixtures, key=loss_of), scored == contexts[0]
    with_repeats = min(loss_of(weight * repeats + (1 - weight) * bigram) for weight in _WEIGHTS)
    return [loss_of(unigram[scored]), loss_of(bigram), with_repeats]


def loss_of(chances: np.ndarray) -> float:
    return float(-np.log(chances).mean())


if __name__ == "__main__":
    main()
