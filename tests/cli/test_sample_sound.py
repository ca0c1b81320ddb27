import wave

import numpy as np
import pytest

from raytrainer import UserError, load, main
from raytrainer.audio.io import read_audio
from raytrainer.audio.recording import encode_file
from raytrainer.storage import Folder
from tests.generation.models import write_tiny
from tests.music import music_run, tagged_run, write_song
from tests.pairs import made_up_tracks, tiny_fine, write_folders


def sample(*words):
    return main(["sample", str(music_run()), *map(str, words)])


@pytest.mark.slow
def test_sound_has_the_length_asked_for_and_follows_the_seed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert [sample("--seconds", 0.25, "--seed", seed) for seed in (1, 1, 2)] == [0, 0, 0]
    files = [tmp_path / f"sample-{number}.wav" for number in (1, 2, 3)]
    assert capsys.readouterr().out.splitlines()[-3:] == list(map(str, files))
    assert files[0].read_bytes() == files[1].read_bytes() != files[2].read_bytes()
    with wave.open(str(files[0])) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, 6000)


@pytest.mark.slow
def test_a_prompt_comes_before_its_continuation(tmp_path):
    prompt = write_song(tmp_path / "prompt.flac", 1.5, rate=44_100)
    for name in ("out.flac", "out.npy"):
        assert sample("--prompt-audio", prompt, "--seconds", 0.5, "--seed", 0, "--out", tmp_path / name) == 0
    assert (tmp_path / "out.flac").read_bytes().startswith(b"fLaC")
    assert len(read_audio(tmp_path / "out.flac", 24_000)) == 48_000

    model, codes = load(music_run()), np.load(tmp_path / "out.npy")
    assert codes[:16].tolist() == encode_file(model.tokenizer, prompt).codes[:16].tolist()
    assert model.generate_sound(prompt, seconds=0.5, seed=0).codes.tolist() == codes.tolist()


@pytest.mark.slow
def test_tags_and_guidance_steer_as_in_python(tmp_path):
    words = ["--tags", "Slow Jazz", "--tags", "<b>rock</b>", "--guidance", "9", "--match-guidance", "2"]
    out = tmp_path / "out.npy"
    assert (
        main(["sample", str(tagged_run()), *words, "--seconds", "1", "--seed", "0", "--out", str(out)]) == 0
    )
    model, options = load(tagged_run()), {"guidance": 9, "match_guidance": 2, "seconds": 1, "seed": 0}
    both, one = (
        model.generate_sound(tags=tags, **options).codes.tolist() for tags in (model.tags, model.tags[:1])
    )
    assert np.load(out).tolist() == both != one


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "song.txt"], "cannot tell an audio format"),
        (["--seconds", "0"], "sample.seconds takes a number above 0"),
        (["--seconds", "1", "--max-tokens", "5"], "give only one"),
        (["--prompt", "la la"], "use --prompt-audio"),
        (["--tags", "jazz"], "train one with data.tags"),
        (["--match-guidance", "2"], "trained without delayed.match"),
        (["--prompt-audio", "missing.wav"], "cannot read missing.wav"),
        (["--prompt-audio", "a.wav", "--out", "a.wav"], "would overwrite the input"),
        (["--prompt-audio", "wide.npy"], "give integers of shape (frames, 7)"),
    ],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, capsys, words, message):
    music_run()
    capsys.readouterr()
    monkeypatch.chdir(tmp_path)
    np.save("wide.npy", np.zeros((3, 15), int))
    assert sample(*words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_text_and_sound_are_not_mixed_up(tmp_path, capsys):
    write_tiny(tmp_path / "text")
    for flag in ("--seconds", "--tags", "--guidance"):
        assert main(["sample", str(tmp_path / "text"), flag, "1"]) == 2
        assert "this model writes text" in capsys.readouterr().err
    with pytest.raises(UserError, match="does not write text"):
        load(music_run()).generate()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train"], ["tune", "--tune.trials", "1"]])
def test_the_command_suggested_for_a_fine_model_works(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = tiny_fine(write_folders(tmp_path / "pairs"), "run", {"train.steps": 2})
    (tmp_path / "fine.yaml").write_text(config.to_yaml())
    assert main([*command, "fine.yaml"]) == 0
    (suggested,) = (line for line in capsys.readouterr().out.splitlines() if "raytrainer sample" in line)
    np.save("coarse.npy", made_up_tracks()["song-1"][0])
    assert main(suggested.replace("AUDIO_OR_CODES", "coarse.npy").split()[1:]) == 0
    assert np.load("sample-1.npy").shape == (6, 3)


@pytest.mark.slow
def test_prompts_and_results_may_be_in_a_bucket(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bucket, options = Folder.at(s3), ("--seconds", 0.2, "--seed", 0)
    bucket.write("in.flac", write_song(tmp_path / "in.flac", 0.5).read_bytes())
    assert sample("--prompt-audio", "in.flac", *options, "--out", "out.wav") == 0
    assert sample("--prompt-audio", f"{s3}/in.flac", *options, "--out", f"{s3}/out.wav") == 0
    assert bucket.read("out.wav") == (tmp_path / "out.wav").read_bytes()
    assert sample("--prompt-audio", f"{s3}/in.flac", "--out", f"{s3}/in.flac") == 2
    assert sample("--prompt-audio", f"{s3}/missing.flac") == 2
    assert main(["roundtrip", f"{s3}/in.flac", "--codec", str(music_run()), "--out", f"{s3}/trip.npy"]) == 0
    assert main(["sample", write_tiny(tmp_path / "text"), "--prompt", "Hi", "--out", f"{s3}/out.txt"]) == 0
    assert bucket.read("out.txt").startswith(b"Hi") and bucket.has("trip.npy")
