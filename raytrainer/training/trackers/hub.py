"""Pushes a run's milestones to the Hugging Face Hub, in the background of the command's process."""

import queue
import tempfile
import threading

from raytrainer.config import Config
from raytrainer.config.outputs import HubConfig
from raytrainer.convert.export import open_repository, push_export, write_export
from raytrainer.convert.hf import require_text_task
from raytrainer.convert.loading import with_base
from raytrainer.errors import UserError
from raytrainer.model.io import StoredModel
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import best_first
from raytrainer.storage.hub import HubWriter
from raytrainer.training.messages import Message, Saved
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.trackers.base import RunInfo, Tracker


def checked_repository(config: Config) -> HubWriter | None:
    """For before any worker starts: a bad token should not first show at a milestone hours later."""
    if config.hub.repo is None:
        return None
    if config.hub.format != "raytrainer":
        require_text_task(config.task.name, config.hub.format)
    if config.hub.format == "peft" and not config.lora.rank:
        raise UserError("hub.format peft holds an adapter; set lora.rank, or hub.format hf")
    return open_repository(config.hub.repo, config.hub.private)


class HubTracker(Tracker):
    """Pushes an export at every milestone, and the best checkpoint at the end, from a thread."""

    name = "the Hub push"

    def __init__(self, config: HubConfig, writer: HubWriter, logger: RunLogger) -> None:
        self._config, self._writer, self._logger = config, writer, logger
        self._waiting: queue.SimpleQueue[Folder | None] = queue.SimpleQueue()
        # A daemon, so that an upload that hangs cannot keep the command from ending.
        self._thread = threading.Thread(target=self._push_all, name="hub-push", daemon=True)

    def start(self, run: RunInfo) -> None:
        self._thread.start()

    def on_message(self, message: Message) -> None:
        if isinstance(message, Saved) and message.milestone:
            self._waiting.put(message.checkpoint)

    def finish(self, state: str, reason: str | None) -> None:
        """A finished run leaves its best checkpoint on top, so that its name loads what its folder does."""
        if state == "finished":
            for best in best_first(self._logger.folder)[:1]:
                self._waiting.put(best)
        self._waiting.put(None)
        self._thread.join(min(60 * self._config.wait_minutes, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            self._report_failure(self._logger.folder, "the upload outlasted hub.wait_minutes")

    def _push_all(self) -> None:
        on_top = None
        while checkpoint := self._waiting.get():
            if checkpoint == on_top:
                continue
            try:
                self._push(checkpoint)
                on_top = checkpoint
            except Exception as error:  # a failed upload never ends a run, or the uploads after it
                self._report_failure(checkpoint, str(error) if isinstance(error, UserError) else repr(error))

    def _push(self, checkpoint: Folder) -> None:
        stored = with_base(StoredModel.read(checkpoint))
        with tempfile.TemporaryDirectory() as scratch:
            write_export(stored, Folder.at(scratch), self._config.format)
            name = push_export(stored, Folder.at(scratch), self._writer)
        self._logger.event("hub_push", f"pushed as {name}", stored.step)

    def _report_failure(self, model: Folder, reason: str) -> None:
        again = f"raytrainer export {model} --format {self._config.format} --push {self._writer.name}"
        self._logger.event("hub_failure", f"{reason}. To push it later: {again}")
