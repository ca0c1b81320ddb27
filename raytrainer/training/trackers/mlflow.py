"""The tracker for MLflow."""

import re
import time
from collections.abc import Mapping

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from raytrainer.training.messages import Sampled
from raytrainer.training.run_dir import CONFIG, SAMPLES
from raytrainer.training.trackers.base import RunInfo, Tracker

_STATUS = {"finished": "FINISHED", "stopped": "KILLED"}


class MlflowTracker(Tracker):
    """Mirrors a run's config, metrics and samples to one MLflow run, across resumes."""

    name = "MLflow"

    def start(self, run: RunInfo) -> None:
        config, self._folder = run.config.mlflow, run.folder
        self._client = client = MlflowClient(config.tracking_uri)
        found = client.get_experiment_by_name(config.experiment)
        experiment = found.experiment_id if found else client.create_experiment(config.experiment)
        # The run's own id finds it again after a resume, also on a server that a resume names anew.
        earlier = client.search_runs([experiment], f"tags.raytrainer_id = '{run.id}'", max_results=1)
        if earlier:
            self._id = earlier[0].info.run_id
            client.update_run(self._id, "RUNNING")
        else:
            tags = {"raytrainer_id": run.id}
            self._id = client.create_run(experiment, run_name=run.folder.name, tags=tags).info.run_id
            # MLflow's parameters cannot change, so they are the first command's. The file follows resumes.
            keys = {key: value for key, value in run.config.flat().items() if value is not None}
            client.log_batch(self._id, params=[Param(key, str(value)) for key, value in keys.items()])
        client.log_text(self._id, run.config.to_yaml(), CONFIG)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        now = round(1000 * time.time())
        batch = [Metric(re.sub(r"[^\w./ -]", "_", name), value, now, step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=batch, synchronous=False)

    def log_sample(self, sample: Sampled) -> None:
        for name in sample.files:
            self._client.log_artifact(self._id, str((self._folder / SAMPLES).local_copy(name)), SAMPLES)

    def finish(self, state: str, reason: str | None) -> None:
        self._client.set_terminated(self._id, _STATUS.get(state, "FAILED"))  # it waits for the metrics
