"""One checkpoint as it is served. A request stays with the one that it started on."""

import time
from concurrent.futures import Executor
from dataclasses import asdict, dataclass

import torch

from raytrainer.generation.cache import KVCache
from raytrainer.generation.engine import SLOTS, Engine
from raytrainer.generation.loaded import Model
from raytrainer.generation.packing import pack_for_batches
from raytrainer.model.stored import StoredModel
from raytrainer.serving.batcher import Batcher, RequestGroup
from raytrainer.serving.lanes import Scheduler, express_slots
from raytrainer.serving.metrics import ServerMetrics
from raytrainer.serving.responses import ModelCard
from raytrainer.serving.settings import ServeSettings
from raytrainer.tokenizers.chat import ChatTemplate

_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Limits:
    context: int
    slots: int
    max_prompt_tokens: int
    max_tokens: int
    max_choices: int
    max_upload_bytes: int
    max_prompt_seconds: float
    max_seconds: float


class ServedModel:
    def __init__(
        self, stored: StoredModel, settings: ServeSettings, thread: Executor, metrics: ServerMetrics
    ) -> None:
        self.name, self.loaded = settings.served_name, int(time.time())
        self.model = model = Model(stored, settings.device, settings.quantize, settings.context)
        pack_for_batches(model.transformer)
        self.chat = ChatTemplate.of(model.tokenizer)
        scheduler = Scheduler[RequestGroup](settings.slots or _affordable_slots(model))
        engine = Engine(model.transformer, scheduler.all_slots, model.context)
        self.batcher = Batcher(engine, scheduler, settings.max_queue, thread, metrics)
        self.limits = Limits(
            context=model.context,
            slots=scheduler.slots,
            max_prompt_tokens=settings.max_prompt_tokens or model.context,
            max_tokens=settings.max_tokens,
            max_choices=min(settings.max_choices, self.batcher.capacity),
            max_upload_bytes=settings.max_upload_bytes,
            max_prompt_seconds=settings.max_prompt_seconds,
            max_seconds=settings.max_seconds,
        )

    def card(self) -> ModelCard:
        sample = asdict(self.model.config.sample)
        shown = ("prompt", "max_tokens", "seconds", "temperature", "top_k", "top_p", "min_p")
        return {
            "id": self.name,
            "object": "model",
            "created": self.loaded,
            "owned_by": "raytrainer",
            "step": self.model.step,
            "chat": self.chat is not None,
            "limits": asdict(self.limits),
            "sample": {key: sample[key] for key in shown},
        }


def _affordable_slots(model: Model) -> int:
    """A GPU gives a third of its memory, since --follow holds two caches for a moment."""
    budget = torch.cuda.mem_get_info(model.device)[1] // 3 if model.device.type == "cuda" else _CACHE_BYTES
    fitting = budget // KVCache.slot_bytes(model.transformer.arch, model.context, torch.float32)
    return next((slots for slots in range(SLOTS, 1, -1) if slots + express_slots(slots) <= fitting), 1)
