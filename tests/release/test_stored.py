"""What the release stored still opens, scores the same, and goes on to the same losses."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import raytrainer
from tests.release import support
from tests.release.support import STOPPED_RUNS, assert_matches, command, curves, evaluate, generated

RESULTS = json.loads((support.HERE / "results.json").read_text())
FROM_RAW_DATA = [name for name, (_, values) in STOPPED_RUNS.items() if "raw/" in str(values)]

pytestmark = pytest.mark.usefixtures("release")


def assert_ends_as_recorded(status, name):
    assert (status.state, status.step) == ("finished", 10)
    found = {"curves": curves(status.dir), "samples": support.samples(status.dir)}
    assert_matches(found, {key: RESULTS["runs"][name][key] for key in found})


def assert_resumed_as_recorded(status, name):
    assert_ends_as_recorded(status, name)
    events = map(json.loads, Path(status.dir, "events.jsonl").read_text().splitlines())
    starts = [(event["kind"], event["step"]) for event in events if event["kind"] in ("start", "resume")]
    assert starts == [("start", 0), ("resume", RESULTS["runs"][name]["status"]["saved_step"])]


@pytest.mark.parametrize("name", support.DATA)
def test_prepared_data_gives_the_recorded_scores(name):
    shutil.rmtree("raw")
    recorded = RESULTS["data"][name]
    assert_matches(evaluate(recorded["model"], f"data/{name}", windows=0), recorded["scores"])


@pytest.mark.parametrize("name", ["bytes", "bpe", "pairs", "music"])
def test_repeating_prepare_gives_the_folder_that_it_made(name, release):
    source, options = support.DATA[name]
    manifest = Path("data", name, "manifest.json").read_bytes()
    prepared = raytrainer.prepare(source, f"data/{name}", workers=0, **options)
    assert str(prepared.folder) == str(release / "data" / name)
    assert Path("data", name, "manifest.json").read_bytes() == manifest


@pytest.mark.slow
@pytest.mark.parametrize("run", STOPPED_RUNS)
def test_a_stopped_run_gives_its_recorded_status_scores_and_sample(run):
    folder = f"runs/{run}"
    found = {
        "status": dataclasses.asdict(raytrainer.status(folder)),
        "scores": evaluate(folder),
        "generated": generated(folder),
    }
    assert_matches(found, {key: RESULTS["runs"][run][key] for key in found})


@pytest.mark.slow
@pytest.mark.parametrize("run", STOPPED_RUNS)
def test_a_stopped_run_resumes_to_the_recorded_curve(run):
    assert_resumed_as_recorded(raytrainer.resume(f"runs/{run}"), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", FROM_RAW_DATA)
def test_a_stopped_run_resumes_from_its_raw_data_once_the_cache_is_gone(run):
    shutil.rmtree("cache")
    assert_resumed_as_recorded(raytrainer.resume(f"runs/{run}"), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["text", "chat", "mixture", "finetune_chat", "fine"])
def test_a_stopped_run_resumes_from_the_cache_once_its_raw_data_and_first_model_are_gone(run):
    shutil.rmtree("raw")
    shutil.rmtree("llama")
    assert_resumed_as_recorded(raytrainer.resume(f"runs/{run}"), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["text", "chat", "mixture", "finetune_chat", "wave", "music", "fine"])
def test_repeating_the_command_that_began_a_run_resumes_it(run):
    assert_resumed_as_recorded(raytrainer.train(support.config_of(run)), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["classic", "chat", "finetune", "wave", "music", "fine", "tilted"])
def test_the_stored_config_of_a_run_trains_from_the_start_to_the_recorded_curve(run):
    config = raytrainer.load_config(f"runs/{run}/config.yaml", {"run.dir": "again"})
    assert_ends_as_recorded(raytrainer.train(config), run)


@pytest.mark.slow
@pytest.mark.parametrize("run", support.CONFIGS_ONLY)
def test_a_task_or_codec_written_for_the_release_trains_and_generates_as_recorded(run):
    status = raytrainer.train(f"configs/{run}.yaml")
    assert_ends_as_recorded(status, run)
    assert generated(status.dir) == RESULTS["runs"][run]["generated"]


def test_a_checkpoint_is_a_model_and_its_run_starts_another():
    scores = RESULTS["runs"]["classic"]["scores"]
    assert_matches(evaluate(f"runs/classic/checkpoints/step-{scores['step']:08}"), scores)
    values = {"init.model": "runs/classic", "run.dir": "warm"}
    warm = raytrainer.train(raytrainer.load_config("runs/classic/config.yaml", values))
    assert_matches(curves(warm.dir)["val/loss"]["0"], scores["val/loss"])


@pytest.mark.slow
@pytest.mark.parametrize("export", RESULTS["exports"])
def test_an_export_gives_the_recorded_scores_and_sample(export):
    shutil.rmtree("runs")
    recorded = RESULTS["exports"][export]
    assert_matches(evaluate(export, recorded["data"]), recorded["scores"])
    assert generated(export) == recorded["generated"]


@pytest.mark.slow
@pytest.mark.parametrize("export", RESULTS["exports"])
def test_a_stopped_run_exports_to_the_same_model_as_in_the_release(export):
    run, form = Path(export).name.split("-")
    out, recorded = raytrainer.export(f"runs/{run}", "anew", format=form), RESULTS["exports"][export]
    shutil.rmtree("runs")
    assert_matches(evaluate(out, recorded["data"]), recorded["scores"])


def test_a_sweep_stands_for_its_best_trial():
    assert_matches(evaluate("runs/sweep", "raw/story.jsonl"), RESULTS["sweep"]["scores"])


@pytest.mark.slow
@pytest.mark.parametrize("by", ["its config file", "the first command"])
def test_a_half_done_sweep_goes_on_to_the_recorded_ranking(by):
    result = raytrainer.tune(
        "runs/sweep/config.yaml" if by == "its config file" else support.config_of("sweep")
    )
    assert_matches(support.ranking(result), RESULTS["sweep"]["ranking"])
    found = {trial.name: curves(Path(result.dir, trial.name)) for trial in result.trials}
    assert_matches(found, RESULTS["sweep"]["curves"])
    assert result.best == result.trials[0] and result.stopped_by is None
    assert result.best_config.optim.lr == result.best.values["optim.lr"]


@pytest.mark.parametrize("runs", [["text", "mixture", "music"], ["sweep"]], ids=["runs", "sweep"])
def test_stored_runs_and_sweeps_make_a_report(runs):
    page = Path(raytrainer.report(*(f"runs/{name}" for name in runs), out="page.html")).read_text()
    assert all(name in page for name in runs)


def test_the_commands_print_the_recorded_results():
    recorded = RESULTS["runs"]["text"]
    assert_matches(json.loads(command("status", "runs/text", "--json")), recorded["status"])
    scores = command("eval", "runs/text", "--json", "--device", "cpu", "--precision", "float32")
    assert_matches(json.loads(scores), recorded["scores"])
    command("resume", "runs/text")
    assert_resumed_as_recorded(raytrainer.status("runs/text"), "text")


@pytest.mark.slow
@pytest.mark.parametrize("run", ["wave"])
@pytest.mark.parametrize("name", support.TEXT_OPTIONS)
def test_a_keyword_of_generate_keeps_its_meaning(name, run):
    model, recorded = raytrainer.load(f"runs/{run}", device="cpu"), RESULTS["texts"][name]
    options = {"max_tokens": 30} | support.TEXT_OPTIONS[name]
    assert model.generate(prompt="The cat", **options) == recorded
    assert "".join(model.stream(prompt="The cat", **options)) == recorded
    assert model.generate_many(prompts=["The cat", "A dog"], **options)[0] == recorded
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    assert (
        command("sample", f"runs/{run}", "--device=cpu", "--prompt=The cat", *flags) == f"The cat{recorded}\n"
    )


def test_generate_takes_one_stop_string_or_several_and_none_for_a_default():
    model, text = raytrainer.load("runs/wave", "cpu"), RESULTS["texts"]["plain"]
    stop, unset = text[8:12], dict.fromkeys(support.TEXT_OPTIONS.keys() - {"plain", "seed", "max_tokens"})
    assert model.generate("The cat", seed=4, max_tokens=30, stop=None, **unset) == text
    assert model.generate("The cat", seed=4, stop=stop) == text.partition(stop)[0]
    assert "".join(model.stream("The cat", seed=4, stop=["#", stop])) == text.partition(stop)[0]
    assert model.generate_many(["The cat"], seed=4, stop=stop) == [text.partition(stop)[0]]


def test_each_keyword_of_generate_sound_keeps_its_meaning():
    model = raytrainer.load("runs/music", "cpu")
    sounds = {name: model.generate_sound(**options) for name, options in support.SOUND_OPTIONS.items()}
    assert {name: support.flat_codes(sound) for name, sound in sounds.items()} == RESULTS["codes"]


def test_generated_sound_follows_its_prompt_reports_progress_and_is_saved():
    model, progress = raytrainer.load("runs/music", "cpu"), []
    sound = model.generate_sound(seconds=0.4, seed=1, on_progress=lambda *both: progress.append(both))
    done, total = progress[-1]
    assert done == total > 1
    assert (sound.sample_rate, sound.samples.shape, sound.samples.dtype) == (24_000, (9600,), "float32")
    assert sound.spectrogram().startswith(b"\x89PNG")
    sound.save("sound.wav")
    sound.save("sound.npy")
    assert Path("sound.wav").read_bytes().startswith(b"RIFF")
    longer = model.generate_sound(prompt_audio="sound.npy", seconds=0.2)
    assert len(longer.codes) > len(sound.codes) and (longer.codes[: len(sound.codes)] == sound.codes).all()


def test_a_stored_codec_takes_a_song_there_and_back_with_the_recorded_error():
    trip = raytrainer.round_trip("raw/songs/song-0.wav", codec="data/music", device="cpu")
    assert len(trip.sound.samples) == 54_000
    # Finding a waveform for a spectrum takes many rounds, which magnify the rounding of another CPU.
    assert trip.error_db == pytest.approx(RESULTS["round_trip_db"], rel=0 if support.EXACT else 0.02)
