"""The pages, in Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import raytrainer
from tests.music import music_run
from tests.reporting.support import config, guarded_run, plain_run, rewritten
from tests.support import events, json_lines, series

MARKUP = '<b>x<i onmouseover="alert(1)">&amp;%{y}{{ 7 * 7 }}'
SAMPLE = "\n</pre></script><!--<script>alert(1)</script> <img src=x> café 音楽"


@pytest.fixture
def opened(page, tmp_path):
    """Opens the report of some runs. The page may fetch nothing, and may complain of nothing."""
    fetched, problems = [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    out = tmp_path / "page.html"

    def open_report(*runs):
        raytrainer.report(*runs, out=out)
        page.goto(out.as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield open_report
    assert {url for url in fetched if not url.startswith("data:")} == {out.as_uri()} and not problems


def plot(page, title):
    return page.locator(f'figure[aria-label="{title}"] .plot')


def traces(page, title):
    """What Plotly has drawn, by the name of each curve and the sign of each mark."""
    drawn = plot(page, title).evaluate("plot => plot.data.filter(trace => trace.visible !== false)")
    return {trace.get("meta") or str(trace.get("text")): trace for trace in reversed(drawn)}


@pytest.mark.slow
def test_a_run_with_its_curves_marks_and_controls(opened):
    run = guarded_run()
    page, validated = opened(run), [line for line in json_lines(run) if "val/loss" in line]
    for choice, key in (("Tokens", "data/tokens"), ("Time", "time/train_s"), ("Step", "step")):
        page.get_by_label(choice, exact=True).check()
        drawn = traces(page, "Loss")
        assert drawn["val/loss"]["x"] == [line[key] for line in validated]
    assert drawn["val/loss"]["y"] == pytest.approx(series(run, "val/loss"), rel=1e-5)
    assert drawn["train/loss"]["y"] == pytest.approx(list(filter(None, series(run))), rel=1e-5)
    assert drawn["◀"]["x"] == [events(run, "rollback")[0]["step"]] and drawn["▶"]["x"] == [70]
    assert {13, 37} <= set(drawn["✕"]["x"]) and events(run, "panic")[-1]["step"] in drawn["▲"]["x"]
    for title, name, key in (
        ("Learning rate", "optim/lr", "optim/lr"),
        ("Gradient norm", "clip", "optim/clip"),
        ("Tokens a second", "tokens a second", "speed/tokens_per_s"),
        ("MFU", "MFU", "speed/mfu"),
    ):
        assert traces(page, title)[name]["y"] == pytest.approx(series(run, key), rel=1e-5)
    expect(page.locator("#figures")).to_contain_text(f"{raytrainer.status(run).best_loss:.4f}")
    expect(page.locator("#config dl").first).to_contain_text("panic.enabledtrue")

    def span(title):
        low, high = plot(page, title).evaluate("plot => plot.layout.xaxis.range")
        return high - low

    plot(page, "Loss").scroll_into_view_if_needed()
    whole, box = span("MFU"), plot(page, "Loss").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 200)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 200, steps=2)
    page.mouse.up()
    expect(plot(page, "MFU").locator(".xtick text").first).not_to_have_text("0")
    assert span("MFU") == span("Loss") < whole / 2


@pytest.mark.slow
def test_a_long_run_stays_small_and_shows_its_spikes_and_sources(opened, tmp_path):
    spikes = {12_345: 3.0, 40_001: 500.0}
    lines = [{"step": step, "train/loss": spikes.get(step, 2 + step % 7 / 100)} for step in range(1, 60_001)]
    lines[-1] |= {"val/loss": 2.5, "val/books/loss": 2, "val/code/loss": 3}
    page = opened(rewritten(tmp_path / "run", lines))
    by_source = traces(page, "Validation loss by source")
    assert {name: trace["y"] for name, trace in by_source.items()} == {"books": [2], "code": [3]}
    drawn = traces(page, "Loss")["train/loss"]
    assert len(drawn["x"]) <= 4002 and spikes.items() <= set(zip(drawn["x"], drawn["y"], strict=True))
    assert plot(page, "Loss").evaluate("plot => plot.layout.yaxis.range[1]") < 10
    expect(plot(page, "Loss").locator(".textpoint")).to_have_text("500")


@pytest.mark.slow
def test_an_overlay_shows_what_differs_and_names_and_samples_stay_text(opened, tmp_path):
    odd = rewritten(tmp_path / MARKUP, state="failed", reason=SAMPLE)
    state = json.loads((odd / "state.json").read_text())
    state["config"]["sample"]["prompt"], state["config"]["optim"]["lr"] = SAMPLE, 0.125
    (odd / "state.json").write_text(json.dumps(state))
    (odd / "samples" / "step-00000010-text-1.txt").write_text(SAMPLE + "\0\x1b")
    page = opened(plain_run(), odd)
    assert page.locator("#runs tbody th").all_text_contents() == ["plain", MARKUP]
    assert page.locator("#differing tbody th").all_text_contents() == ["optim.lr", "sample.prompt"]
    assert page.locator("#differing tbody td").last.text_content() == SAMPLE
    assert page.locator("#samples pre").last.text_content() == SAMPLE + "␀␛"
    assert page.locator("img, [onmouseover]").count() == 0

    page.locator("nav").get_by_label("plain").uncheck()
    expect(plot(page, "Validation loss").locator(".trace")).to_have_count(1)
    plot(page, "Validation loss").locator(".point").last.hover(force=True)
    expect(plot(page, "Validation loss").locator(".hovertext")).to_contain_text(MARKUP)


@pytest.mark.slow
def test_music_gets_players_spectrograms_and_the_loss_of_each_level(opened):
    page = opened(music_run())
    expect(page.locator("#samples audio")).to_have_count(3)
    card = page.locator("#samples article", has_text="from-nothing")
    expect(card.locator("audio")).to_have_js_property("duration", 0.3)
    expect(card.locator("img")).to_have_js_property("naturalHeight", 256)
    drawn = traces(page, "Validation loss by level")["level 1"]["y"]
    assert drawn == pytest.approx(series(music_run(), "val/loss_level_1"), rel=1e-5)


@pytest.mark.slow
def test_a_sweep_shows_curves_keys_and_the_ranking(opened):
    space = {"optim.lr": {"grid": [0.003, 0.03, 1e6]}, "model.dropout": {"uniform": [0, 0.2]}}
    result = raytrainer.tune(
        config("sweep", {"tune": {"space": space, "search": "random", "trials": 4, "checks": 2}})
    )
    page, best = opened(result.dir), result.best
    assert page.locator("#ranking tbody th").all_text_contents() == [trial.name for trial in result.trials]
    expect(page.locator("#findings")).to_contain_text(f"The best is {best.name}.")
    expect(page.locator("#findings")).to_contain_text("1 of 4 trials diverged.")
    assert len(traces(page, "val/loss")) == 4
    points = {
        point
        for trace in traces(page, "model.dropout").values()
        for point in zip(trace["x"], trace["y"], strict=True)
    }
    assert len(points) == 4
    assert points >= {(trial.values["model.dropout"], trial.loss) for trial in result.trials if trial.loss}
    overlay = Path(raytrainer.report(result.dir, plain_run(), out=Path(result.dir) / "both.html")).read_text()
    assert re.findall('<tr data-run="(.*?)"', overlay) == [best.name, "plain"]
    expect(plot(page, "optim.lr").locator(".xtick text")).to_have_count(4)


@pytest.mark.slow
def test_a_run_that_has_logged_nothing_yet(opened, tmp_path):
    run = rewritten(tmp_path / "run", state="running")
    for name in ("checkpoints", "samples"):
        shutil.rmtree(run / name)
    for name in ("metrics.jsonl", "events.jsonl"):
        (run / name).unlink()
    expect(opened(run).locator("body")).to_contain_text("No metrics have been logged yet.")
