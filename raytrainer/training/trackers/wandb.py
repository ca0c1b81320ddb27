"""Mirrors a run to Weights & Biases, from the command's process, so one W&B run outlives its workers."""

import contextlib
import html
import logging
from collections.abc import Iterator
from typing import Any

from raytrainer.config import Config
from raytrainer.storage import Folder, local_cache_folder
from raytrainer.training.messages import Measured, Message, Sampled
from raytrainer.training.run_dir import SAMPLES

log = logging.getLogger(__name__)


class WandbTracker:
    def __init__(self, config: Config, folder: Folder, run_id: str) -> None:
        self._folder, self._warned = folder, False
        self._run: Any = None
        with self._harmless():
            import wandb

            self._run = wandb.init(
                id=run_id,
                resume="allow",
                dir=str(folder if folder.is_local else local_cache_folder()),
                project=config.wandb.project,
                entity=config.wandb.entity,
                name=config.wandb.name or folder.name,
                group=config.wandb.group,
                reinit="create_new",
                settings=wandb.Settings(silent=True, console="off", init_timeout=30, login_timeout=60),
            )
            self._run.config.update(config.nested(), allow_val_change=True)
            # W&B's own step may never go back, and ours does, after a crash or a rollback.
            self._run.define_metric("*", step_metric="step")

    def __call__(self, message: Message) -> None:
        if self._run is None:
            return
        with self._harmless():
            match message:
                case Measured(line):
                    self._run.log({key: value for key, value in line.items() if value is not None})
                case Sampled(step):
                    self._run.log({"step": step, **self._media(message)})

    def close(self, failure: str | None) -> None:
        if self._run is None:
            return
        with self._harmless():
            if failure:
                self._run.alert(title=f"{self._folder.name[:50]} failed", text=failure[:4000], level="ERROR")
            self._run.finish(exit_code=1 if failure else 0)

    def _media(self, sample: Sampled) -> dict[str, Any]:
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
        return media

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # W&B's failure never ends a run
            if not self._warned:
                log.warning("W&B failed (%s); the run goes on, and metrics.jsonl has everything", error)
            self._warned = True
