"""One replica's state: the checkpoint that it serves, and how it follows a run."""

import asyncio
import logging
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict, dataclass

import torch

from raytrainer.convert.loading import read_model, with_base
from raytrainer.errors import UserError
from raytrainer.generation.engine import SLOTS, Engine
from raytrainer.generation.mkldnn_linear import pack_for_batches
from raytrainer.generation.model import Model
from raytrainer.model.io import StoredModel
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.protocol import ModelCard
from raytrainer.serving.scheduler import Batcher, RequestGroup, Scheduler
from raytrainer.serving.settings import ServeSettings
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import best_first
from raytrainer.tokenizers.chat import ChatTemplate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Limits:
    """The most that one request may ask of the served model."""

    context: int
    slots: int
    max_prompt_tokens: int
    max_tokens: int
    max_choices: int
    max_upload_bytes: int
    max_prompt_seconds: float
    max_seconds: float


class ServedModel:
    """One checkpoint with its engine. A request stays with the one that it started on."""

    def __init__(
        self, stored: StoredModel, settings: ServeSettings, thread: Executor, metrics: ServerMetrics
    ) -> None:
        self.name, self.loaded = settings.served_name, int(time.time())
        self.model = model = Model(stored, settings.device, settings.quantize, settings.context)
        pack_for_batches(model.transformer)
        self.chat = ChatTemplate.of(model.tokenizer)
        scheduler = Scheduler[RequestGroup](settings.slots or SLOTS)
        engine = Engine(model.transformer, scheduler.all_slots, model.context, settings.cache_bytes)
        if settings.cache_bytes and settings.cache_bytes < (least := engine.cache.sequence_bytes):
            log.warning(
                f"one sequence of {model.context:,} tokens takes {least:,} bytes, and may pass cache_bytes; "
                "lower the context to prevent that"
            )
        self.batcher = Batcher(engine, scheduler, settings.max_queue, thread, metrics)
        self.limits = Limits(
            context=model.context,
            slots=scheduler.slots,
            max_prompt_tokens=settings.max_prompt_tokens or model.context,
            max_tokens=settings.max_tokens,
            max_choices=settings.max_choices,
            max_upload_bytes=settings.max_upload_bytes,
            max_prompt_seconds=settings.max_prompt_seconds,
            max_seconds=settings.max_seconds,
        )

    def card(self) -> ModelCard:
        sample = asdict(self.model.config.sample)
        shown = ("prompt", "max_tokens", "seconds", "temperature", "top_k", "top_p", "min_p")
        scales = self.model.sound_task.scales if self.model.makes_sound else ()
        return {
            "id": self.name,
            "object": "model",
            "created": self.loaded,
            "owned_by": "raytrainer",
            "step": self.model.step,
            "chat": self.chat is not None,
            "limits": asdict(self.limits),
            "sample": {key: sample[key] for key in (*shown, *scales)},
            "tags": self.model.tags,
        }


class Service:
    """Holds the checkpoint that new requests get, and replaces it when it follows a run."""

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
                self._serve(with_base(StoredModel.read(best)))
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
        """Give new requests this model.

        Open requests hold on to the model before, which goes when the last of them ends.
        """
        self.served = ServedModel(stored, self.settings, self._thread, self.metrics)
        self.metrics.model_step.set(stored.step)
