import shutil

import pytest

from raytrainer import UserError, export
from raytrainer.convert.loading import read_model
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from tests.music import music_run, prepared_songs

pytestmark = pytest.mark.slow


def test_a_run_holds_its_codec_once_and_an_export_stands_alone(tmp_path):
    run, wanted = music_run(), prepared_songs().tokenizer().fingerprint()
    assert [path.parent.name for path in run.rglob("*mel.safetensors")] == ["codec"]
    export(run, tmp_path / "export")
    assert "codec" not in Folder.at(tmp_path / "export").read_json("manifest.json")
    assert read_model(tmp_path / "export").tokenizer.fingerprint() == wanted


def test_where_a_checkpoint_finds_its_codec(tmp_path):
    stored = read_model(music_run())
    stored = StoredModel(stored.config.with_values({"run.dir": None}), stored.tokenizer, stored.weights)
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / "sweep.json").touch()
    data = {"data_folder": str(prepared_songs().folder)}
    for trial, run in (("a", None), ("b", data)):
        stored.write(Folder.at(tmp_path / "sweep" / trial / "checkpoints" / "step-1"), progress={}, run=run)
    sweep = shutil.move(tmp_path / "sweep", tmp_path / "moved")
    (shared,) = sweep.rglob("*mel.safetensors")
    assert StoredModel.read(Folder.at(sweep / "a/checkpoints/step-1")).tokenizer.kind == "mel"

    shared.write_bytes(b"damaged")
    assert StoredModel.read(Folder.at(sweep / "b/checkpoints/step-1")).tokenizer.kind == "mel"
    with pytest.raises(UserError, match=f"{shared.name} is missing or damaged"):
        StoredModel.read(Folder.at(sweep / "a/checkpoints/step-1"))
    stored.write(Folder.at(sweep / "b/checkpoints/step-2"), progress={})
    assert StoredModel.read(Folder.at(sweep / "a/checkpoints/step-1")).tokenizer.kind == "mel"
