"""Scripted losses and norms, against values worked out by hand."""

import dataclasses
import json
import math
import random

import pytest
import torch

from raytrainer import load_config
from raytrainer.config.guards import GrokfastConfig
from raytrainer.training.guards import Guards, GuardState, apply_grokfast


def guards_with(values=None, warmup=0, **options):
    return Guards(load_config(None, values), warmup, uniform_loss=5.0, **options)


def play(guards, script):
    return [guards.check(step, loss, norm, amplify=None) for step, (loss, norm) in enumerate(script)]


def test_fixed_and_no_clipping():
    assert play(guards_with({"clip.norm": 2}), [(1, 9)])[0].clip == 2
    assert play(guards_with({"clip.mode": "off"}), [(1, 9)])[0].clip is None


def test_adaptive_clipping_uses_the_ninth_percentile_of_the_250_steps_before():
    verdicts = play(guards_with({"clip.mode": "adaptive"}), [(2, (n + 1) / 1000) for n in range(252)])
    assert {decision.clip for decision in verdicts[:250]} == {0.85}
    # Rank 0.09 x 249 = 22.41 among 0.001, 0.002, ...; a step later the window has moved on by one.
    assert [decision.clip for decision in verdicts[250:]] == pytest.approx([0.02341, 0.02441])


@pytest.mark.parametrize(("norm", "clip"), [(1e-6, 0.001), (50, 0.85), (0.3, 0.3)])
def test_adaptive_clipping_waits_for_warm_up_and_keeps_its_bounds(norm, clip):
    verdicts = play(guards_with({"clip.mode": "adaptive"}, warmup=400), [(2, norm)] * 341)
    assert (verdicts[339].clip, verdicts[340].clip) == (0.85, pytest.approx(clip))


def climbing(steps, norm_growth=1.002, loss_rise=1e-4):
    return [(2 + loss_rise * step, 0.1 * norm_growth**step) for step in range(steps)]


def test_each_panic_lowers_the_rate_and_every_166th_clears_the_optimizer():
    guards = guards_with({"panic.enabled": True})
    verdicts = play(guards, climbing(250 + 332))  # a third grows by 1.002^83 = 1.18
    assert [step for step, decision in enumerate(verdicts) if "panic" in decision.actions] == list(
        range(250, 582)
    )
    assert [step for step, decision in enumerate(verdicts) if decision.clear_optimizer] == [415, 581]
    assert guards.state.lr_scale == pytest.approx(0.73301, abs=1e-5)  # 0.925^(3 x 332 / 250)


@pytest.mark.parametrize("script", [climbing(300, norm_growth=1.001), climbing(300, loss_rise=-1e-4)])
def test_a_panic_needs_both_norm_and_loss_to_climb(script):
    guards = guards_with({"panic.enabled": True})
    play(guards, script)
    assert (guards.state.panics, guards.state.lr_scale) == (0, 1)


def test_grokfast_starts_after_twice_the_warm_up_once_five_ratios_are_high():
    guards = guards_with({"grokfast.enabled": True}, warmup=30)
    assert not guards.starts_grokfast(0, 5.0)  # no training loss yet
    play(guards, [(2.0, 1)])
    assert [guards.starts_grokfast(step, 2.1) for step in range(10, 80, 10)] == [False] * 5 + [True, False]
    assert [guards.state.grokfast.ramp(guards.config.grokfast, step) for step in (60, 560, 5000)] == [
        0,
        0.125,
        1,
    ]

    healthy = guards_with({"grokfast.enabled": True})
    play(healthy, [(2.0, 1)])
    assert not any(healthy.starts_grokfast(step, 2.06) for step in range(10))


def test_grokfast_ramps_both_of_its_factors():
    averages, seen = {}, []
    for ramp, value in ((0.0, 1.0), (0.5, 3.0), (1.0, -2.0)):
        gradient = torch.tensor(value)
        apply_grokfast(GrokfastConfig(), ramp, {"w": gradient}, averages)
        seen.append(gradient.item())
    # m = 1; then 0.4625 + 0.5375 x 3 = 2.075; then 0.925 x 2.075 - 0.075 x 2 = 1.769375
    assert seen == pytest.approx([1, 3 + 0.55 * 2.075, -2 + 1.1 * 1.769375], abs=1e-6)


def test_what_is_not_finite_is_never_applied_amplified_or_remembered():
    guards = guards_with({"grokfast.enabled": True})
    guards.state.grokfast.since = 0
    verdicts = play(guards, [(math.nan, 1), (2, math.inf), (2, math.nan)])
    assert not any(decision.apply for decision in verdicts)
    assert (guards.state.skips, guards.state.history.norms) == (3, [])


def test_spikes_beyond_six_deviations_are_skipped_and_stay_out_of_the_window():
    calm = [(2.0, 1.0), (2.2, 1.2)] * 64  # means 2.1 and 1.1, deviation 0.1
    spikes = [(2.71, 1.1), (2.71, 1.1), (2.1, 1.71), (2.69, 1.69)]
    verdicts = play(guards_with({"skip.spikes": True}), calm + spikes)
    assert [decision.apply for decision in verdicts[128:]] == [False, False, False, True]
    assert all(decision.apply for decision in play(guards_with(), calm + spikes))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (math.nan, "kept being skipped"),
        (3.0, "far above its recent level (2)"),
        (9.0, "untrained model's (5)"),
    ],
)
def test_ten_bad_steps_are_divergence_and_nine_are_not(bad, reason):
    calm = [(2.0, 1)] * 40
    verdicts = play(guards_with(), calm + [(bad, 1)] * 9 + calm + [(bad, 1)] * 10)
    assert not any(decision.diverged for decision in verdicts[:-1])
    assert reason in verdicts[-1].diverged


def test_a_model_with_no_gradient_has_diverged_even_at_an_untrained_loss():
    assert "gradient stayed at zero" in play(guards_with(), [(5.0, 0.0)] * 10)[-1].diverged


def test_a_skipped_spike_never_enters_grokfasts_average():
    guards = guards_with({"grokfast.enabled": True, "skip.spikes": True})
    play(guards, [(2.0, 1.0), (2.2, 1.2)] * 64)
    guards.state.grokfast.since = 0
    assert not guards.check(128, 2.0, 50.0, amplify=pytest.fail).apply
    assert guards.check(129, 2.0, 1.0, amplify=lambda ramp: 2.1).norm == 2.1  # amplified, and no spike


def test_a_noisy_healthy_run_is_left_alone():
    draw = random.Random(0)
    script = [(5 * 0.998**step * draw.lognormvariate(0, 0.3 * min(1, step / 500)), 1) for step in range(4000)]
    assert not any(decision.diverged or not decision.apply for decision in play(guards_with(), script))


def test_a_float16_overflow_halves_the_scale_and_is_no_divergence_until_the_scale_is_spent():
    guards = guards_with(scales_loss=True)
    verdicts = play(guards, [(2, math.inf)] * 16)
    assert not any(decision.apply or decision.diverged for decision in verdicts)
    assert (guards.state.loss_scale.value, guards.state.skips) == (1, 0)
    assert play(guards, [(2, math.inf)] * 10)[-1].diverged
    play(guards, [(2, 1)] * 2000)
    assert guards.state.loss_scale.value == 2


def test_all_state_survives_json():
    guards = guards_with({"panic.enabled": True, "grokfast.enabled": True})
    play(guards, climbing(260))
    guards.starts_grokfast(260, 3.0)
    assert GuardState.from_json(json.loads(json.dumps(dataclasses.asdict(guards.state)))) == guards.state


def pairwise_guards(noisy, values=None):
    return Guards(load_config(None, values), 0, uniform_loss=math.log(2), noisy=noisy)


@pytest.mark.parametrize(
    "losses",
    [[0.693] + [0.8, 0.75, 0.5] * 30, [0.693] + [0.01] * 70 + [0.4] * 20],
    ids=["pairs that are hard to rank", "hard pairs after easy ones"],
)
def test_the_swings_of_a_pairwise_loss_are_no_divergence(losses):
    script = [(loss, 1) for loss in losses]
    assert any(decision.diverged for decision in play(pairwise_guards(noisy=False), script))
    assert not any(decision.diverged for decision in play(pairwise_guards(noisy=True), script))


def test_a_pairwise_loss_diverges_far_below_a_blind_guess_at_a_token():
    decisions = play(pairwise_guards(noisy=True), [(0.693, 1)] + [(1.5, 1)] * 10)
    assert [bool(decision.diverged) for decision in decisions] == [False] * 10 + [True]


def test_a_wrongly_ranked_pair_is_no_spike_to_skip():
    guards = pairwise_guards(noisy=True, values={"skip": {"spikes": True, "window": 8}})
    decisions = play(guards, [(0.693, 1)] + [(0.01, 0.1)] * 8 + [(0.6, 9), (30, 9), (0.1, math.nan)])
    assert [decision.apply for decision in decisions[-3:]] == [True, False, False]
