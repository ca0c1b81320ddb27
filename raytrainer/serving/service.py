"""One replica's state: the checkpoint that new requests get, and how it follows a run."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import torch

from raytrainer.errors import UserError
from raytrainer.model.sources import read_model
from raytrainer.model.stored import StoredModel
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.served import ServedModel
from raytrainer.serving.settings import ServeSettings
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import best_first

log = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: ServeSettings, replica: str = "local") -> None:
        self.settings, self.metrics = settings, ServerMetrics(replica)
        threads = settings.threads or torch.get_num_threads()
        self._thread = ThreadPoolExecutor(1, "engine", torch.set_num_threads, (threads,))
        self._checkpoint = self._best_checkpoint() if settings.follow else None
        self._complaint: str | None = None
        self._serve(read_model(settings.model))

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(self.settings.follow_seconds)
            await asyncio.to_thread(self.catch_up)

    def catch_up(self) -> None:
        """Switch to the run's best checkpoint. One that cannot be read changes nothing."""
        try:
            if (best := self._best_checkpoint()) != self._checkpoint:
                self._serve(StoredModel.read(best))
                self._checkpoint = best
        except Exception as error:  # the run may even prune a checkpoint while it is being read
            if str(error) != self._complaint:
                log.warning("still serving step %d: %s", self.served.model.step, error)
            self._complaint = str(error)

    def _best_checkpoint(self) -> Folder:
        if not (checkpoints := best_first(Folder.at(self.settings.model))):
            raise UserError(f"{self.settings.model} has no checkpoint to follow")
        return checkpoints[0]

    def _serve(self, stored: StoredModel) -> None:
        """Open requests hold on to the model before, which goes when the last of them ends."""
        self.served = ServedModel(stored, self.settings, self._thread, self.metrics)
        self.metrics.model_step.set(stored.step)
