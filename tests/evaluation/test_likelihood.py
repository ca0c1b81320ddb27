"""Sharing prefixes, packing and skipping the head change no log-likelihood."""

import numpy as np
import pytest
import torch

from raytrainer.evaluation.likelihood import ScoredTokens, likelihoods, plan_passes
from tests.evaluation.support import plain_log_prob, plain_log_probs
from tests.generation.models import VARIANTS, randomize, tiny_task

CPU = torch.device("cpu")


def scored(ids, count):
    return ScoredTokens(np.array(list(ids)), np.arange(len(ids)) >= len(ids) - count)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_sequence_scores_as_it_does_alone(variant):
    task = tiny_task(**VARIANTS[variant])
    model = randomize(task.build_model()).requires_grad_(False)
    texts = {b"a cat sat": 4, b"a cat sang": 5, b"a cat s": 1, b"a dog": 3, b"xy": 1, b"the cat sat": 4}
    found = likelihoods(task, model, [scored(*case) for case in texts.items()], CPU)
    expected = [plain_log_prob(model, *case) for case in texts.items()]
    assert [each.log_prob for each in found] == pytest.approx(expected, abs=1e-4)


def test_a_long_sequence_loses_its_start_and_a_long_answer_is_scored_whole():
    task = tiny_task()
    model, ids = randomize(task.build_model()).requires_grad_(False), list(range(40))
    short, long = likelihoods(task, model, [scored(ids, 3), scored(ids, 20)], CPU)
    assert short.log_prob == pytest.approx(plain_log_prob(model, ids[-17:], 3), abs=1e-4)
    in_two = plain_log_prob(model, ids[19:36], 16) + plain_log_prob(model, ids[35:], 4)
    assert long.log_prob == pytest.approx(in_two, abs=1e-4)


def test_greedy_means_that_every_token_is_the_likeliest_and_a_tie_is_not_a_hit():
    task = tiny_task()
    model, ids = randomize(task.build_model()).requires_grad_(False), [5, 6]
    for _ in range(2):
        ids.append(int(plain_log_probs(model, [*ids, 0])[-1].argmax()))
    cases = [scored(ids, 2), scored([*ids[:-1], ids[-1] + 1], 2), scored(ids, 3)]
    assert [each.is_greedy for each in likelihoods(task, model, cases, CPU)] == [True, False, False]
    model.head.out.weight.zero_()  # as at the start of training
    assert not likelihoods(task, model, [scored([5, 6, 7], 2)], CPU)[0].is_greedy


def test_the_blocks_see_each_distinct_prefix_once_and_the_head_only_what_is_scored():
    task = tiny_task()
    model, rows = randomize(task.build_model()).requires_grad_(False), []
    for module in (model.blocks[0], model.blocks[-1].mlp.up, model.head.out):
        module.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[-2]))
    likelihoods(task, model, [scored(b"question" + choice, 2) for choice in (b"AB", b"CD", b"CE")], CPU)
    assert rows == [len("questionAC"), len("nAC"), len("nAC")]


def test_passes_hold_whole_groups_of_like_length_within_a_budget():
    groups = [[scored(range(10 + 90 * (at % 2)), 1)] * 4 for at in range(40)]
    passes = plan_passes(groups, 128, "cpu")
    assert sorted(at for batch in passes for at in batch) == list(range(40))
    assert 2 < len(passes) < 12 and sum(len({at % 2 for at in batch}) > 1 for batch in passes) <= 1
