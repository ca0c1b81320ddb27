import sys
from pathlib import Path

import pytest

import raytrainer
from tests.support import series


@pytest.mark.slow
def test_a_resumed_run_is_one_mlflow_run(tiny, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)  # where MLflow puts a database's artifacts
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    keys = {"mlflow.enabled": True, "mlflow.tracking_uri": uri, "mlflow.experiment": "stories"}
    run = raytrainer.train(tiny(keys | {"sample.count": 1})).dir
    raytrainer.resume(run, {"train.steps": 12})

    client = MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("stories").experiment_id])
    assert (found.info.run_name, found.info.status, found.data.params["model.width"]) == (
        "run",
        "FINISHED",
        "32",
    )
    history = sorted(
        (point.step, point.value) for point in client.get_metric_history(found.info.run_id, "train/loss")
    )
    assert history == list(enumerate(series(run), 1))
    samples = client.download_artifacts(found.info.run_id, "samples/step-00000012-text-1.txt", str(tmp_path))
    assert Path(samples).read_bytes() == Path(run, "samples/step-00000012-text-1.txt").read_bytes()


def test_without_mlflow_the_extra_is_named_before_anything_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.delitem(sys.modules, "raytrainer.training.trackers.mlflow", raising=False)
    with pytest.raises(raytrainer.UserError, match=r"pip install 'raytrainer\[mlflow\]'"):
        raytrainer.train(tiny({"mlflow.enabled": True}))
    assert not (tmp_path / "run" / "state.json").exists()
