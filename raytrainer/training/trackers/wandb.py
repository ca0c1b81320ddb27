"""The tracker for Weights & Biases."""

import html
from collections.abc import Mapping
from typing import Any

from raytrainer.storage import local_cache_folder
from raytrainer.training.messages import Sampled
from raytrainer.training.run_dir import SAMPLES
from raytrainer.training.trackers.base import RunInfo, Tracker


class WandbTracker(Tracker):
    """Mirrors a run's config, metrics and samples to one W&B run, across resumes."""

    name = "W&B"

    def start(self, run: RunInfo) -> None:
        import wandb

        config, self._folder = run.config.wandb, run.folder
        self._run: Any = wandb.init(
            id=run.id,
            resume="allow",
            dir=str(run.folder if run.folder.is_local else local_cache_folder()),
            project=config.project,
            entity=config.entity,
            name=config.name or run.folder.name,
            group=config.group,
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=30, login_timeout=60),
        )
        self._run.config.update(run.config.nested(), allow_val_change=True)
        # W&B's own step may never go back, and ours does, after a crash or a rollback.
        self._run.define_metric("*", step_metric="step")

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def log_sample(self, sample: Sampled) -> None:
        import wandb

        media: dict[str, Any] = {
            f"samples/{sample.name}": wandb.Html(f"<pre>{html.escape(sample.text)}</pre>")
        }
        for name in sample.files:
            ending = name.rsplit(".", 1)[-1]
            if kind := {"wav": wandb.Audio, "png": wandb.Image}.get(ending):
                media[f"samples/{sample.name}_{ending}"] = kind(
                    str((self._folder / SAMPLES).local_copy(name))
                )
        self._run.log({"step": sample.step, **media})

    def finish(self, state: str, reason: str | None) -> None:
        failed = state in ("diverged", "failed")
        if failed:
            self._run.alert(
                title=f"{self._folder.name[:50]} failed", text=(reason or state)[:4000], level="ERROR"
            )
        self._run.finish(exit_code=int(failed))
