import math

import numpy as np
import pytest

from raytrainer import load_config, train
from tests.support import TINY, series
from tests.training.support import spec_of


def test_random_text_trains_and_cannot_be_learned(tiny):
    status = train(tiny({"data.random": "1e5", "train.steps": 40}))
    assert status.state == "finished"
    assert min(series(status.dir, "val/loss")) > math.log(257) - 0.01


def test_a_tokenizer_that_needs_data_gives_way_to_one_of_its_size(tiny):
    corpus = spec_of(tiny({"data": {"random": 20_000, "tokenizer": "bpe", "vocab_size": 1000}})).corpus
    assert np.unique(corpus.stream("train").read(np.array([0]), 20_000)).tolist() == list(range(1000))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "values"),
    [
        ("music-tiny", {"data.tokenizer": "snac_24khz", "model.context": 24}),
        ("fine-tiny", {"model.context": None}),
    ],
)
def test_codes_are_random_in_the_shape_that_their_task_reads(tmp_path, preset, values):
    values = TINY | values | {"data.random": 20_000, "train.steps": 1, "run.dir": tmp_path / "run"}
    values = {key: value for key, value in values.items() if value is not None}
    assert train(load_config(preset, values)).state == "finished"
