"""Opens the sources of `data.mix` with one tokenizer, and makes one corpus of them."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

from raytrainer.config.data import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.prepare.base import Preparation, fingerprint_of
from raytrainer.data.prepare.mapper import Mapper
from raytrainer.data.sources import (
    holds_token_files,
    is_prepared,
    open_source,
    use_cache,
)
from raytrainer.errors import UserError
from raytrainer.storage import Folder
from raytrainer.storage.formats import DATA
from raytrainer.tokenizers.base import Tokenizer
from raytrainer.tokenizers.text import CharTokenizer


class Mixture(Preparation):
    """Each source is prepared and cached as it would be alone. The mixture's own manifest lists them."""

    def __init__(self, config: DataConfig, given: Tokenizer | None, mapper: Mapper = map) -> None:
        self._open_source = partial(open_source, mapper=mapper)
        self._weights, configs = config.weights(), config.sources()
        self._sources: dict[str, Corpus | Preparation] = {}
        self._tokenizer = given or self._agree(configs)
        for name in configs.keys() - self._sources.keys():
            with _about(name):
                self._sources[name] = self._open_source(configs[name], self._tokenizer)
        self.entries = {
            name: {
                "folder": str(source.folder if isinstance(source, Corpus) else source.cache),
                "weight": self._weights[name],
                "fingerprint": source.fingerprint,
            }
            for name, source in sorted(self._sources.items())
        }
        parts = [(name, entry["weight"], entry["fingerprint"]) for name, entry in self.entries.items()]
        self.fingerprint = fingerprint_of("mixture", parts)
        self.recipe = fingerprint_of(self._tokenizer.fingerprint(), self.entries)

    def existing(self, folder: Folder) -> Corpus | None:
        """A mixture of sources that are ready costs only its manifest."""
        return None if self._plans() else self._write(folder, map)

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def tags(self) -> list[str]:
        return sorted({tag for source in self._sources.values() for tag in source.tags()})

    def most_training_tokens(self) -> int:
        return sum(
            source.token_count("train") if isinstance(source, Corpus) else source.most_training_tokens()
            for name, source in self._sources.items()
            if self._weights[name]
        )

    def build(self, folder: Folder, mapper: Mapper = map) -> Corpus:
        for name, plan in self._plans().items():
            with _about(name):
                plan.build(plan.cache, mapper)
        return self._write(folder, mapper)

    def _write(self, folder: Folder, mapper: Mapper) -> Corpus:
        return Corpus.commit(
            folder, self.fingerprint, self.recipe, self._tokenizer, {}, {}, sources=self.entries
        )

    def _plans(self) -> dict[str, Preparation]:
        return {name: plan for name, plan in sorted(self._sources.items()) if isinstance(plan, Preparation)}

    def _agree(self, configs: Mapping[str, DataConfig]) -> Tokenizer:
        """That of the prepared sources, else of token files, else of the heaviest source."""
        by_weight = sorted(configs, key=lambda name: -self._weights[name])
        deciding = [name for name in by_weight if is_prepared(configs[name].path)]
        deciding = deciding or [name for name in by_weight if holds_token_files(configs[name])][:1]
        if not deciding and configs[by_weight[0]].tokenizer == "char":
            fitted = [self._open(name, configs[name]).tokenizer() for name in by_weight]
            self._sources.clear()  # each is opened again, with the characters of all
            return CharTokenizer("".join(own.characters for own in fitted if isinstance(own, CharTokenizer)))
        first, *others = deciding or by_weight[:1]
        tokenizer = self._open(first, configs[first]).tokenizer()
        for name in others:
            if self._open(name, configs[name]).tokenizer().fingerprint() != tokenizer.fingerprint():
                raise UserError(
                    f"the sources {first} and {name} of data.mix were prepared with different tokenizers; "
                    "prepare both with the same one, or give the raw files of one"
                )
        return tokenizer

    def _open(self, name: str, config: DataConfig) -> Corpus | Preparation:
        with _about(name):
            self._sources[name] = self._open_source(config)
        return self._sources[name]


def describe_change(earlier: Folder, now: Corpus | Preparation) -> str | None:
    """How a mixture differs from the one in `earlier`, if both are mixtures and that one is still there."""
    was = DATA.read(earlier).get("sources") if DATA.is_in(earlier) else None
    entries = now.manifest.get("sources") if isinstance(now, Corpus) else getattr(now, "entries", None)
    if not was or not entries:
        return None
    changes = [f"{name} is new" for name in entries if name not in was]
    changes += [f"{name} is gone" for name in was if name not in entries]
    for name in (name for name in entries if name in was):
        if entries[name]["fingerprint"] != was[name]["fingerprint"]:
            changes.append(f"{name} has other content")
        if (then := was[name]["weight"]) != (weight := entries[name]["weight"]):
            changes.append(f"{name} had {then:.4g} of the weight and now has {weight:.4g}")
    return ", ".join(changes)


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"source {name} of data.mix: {error}") from None


def open_data(
    config: DataConfig, tokenizer: Tokenizer | None = None, mapper: Mapper = map
) -> Corpus | Preparation:
    """Open what the data keys name: a mixture or a single source, prepared or still to be prepared.

    `tokenizer` is that of a model which the data must suit. `mapper` runs the first pass over raw files.
    """
    if config.mix:
        return use_cache(Mixture(config, tokenizer, mapper))
    return open_source(config, tokenizer, mapper)
