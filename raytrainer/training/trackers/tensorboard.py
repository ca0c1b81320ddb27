"""The tracker for TensorBoard."""

import textwrap
import time
from collections.abc import Mapping

from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event as EventRecord
from tensorboardX.proto.event_pb2 import SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from raytrainer.storage import local_cache_folder
from raytrainer.training.messages import Event, Sampled
from raytrainer.training.run_dir import SAMPLES
from raytrainer.training.trackers.base import RunInfo, Tracker

TENSORBOARD = "tensorboard"


class TensorBoardTracker(Tracker):
    """Writes event files to the run folder. Steps that a crash or a rollback undid are purged."""

    name = "TensorBoard"

    def start(self, run: RunInfo) -> None:
        self._run_folder, self._target = run.folder, run.folder / TENSORBOARD
        # An object store cannot append, so the file grows on this machine and is copied there.
        self._local = self._target if run.folder.is_local else local_cache_folder() / TENSORBOARD / run.id
        self._writer = SummaryWriter(str(self._local), flush_secs=10, filename_suffix=f".{time.time_ns()}")
        self._writer.add_text("config", _verbatim(run.config.to_yaml()))

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if "val/loss" in metrics:
            self._publish()

    def log_sample(self, sample: Sampled) -> None:
        tag = f"samples/{sample.name}"
        self._writer.add_text(tag, _verbatim(sample.text), sample.step)
        for name in sample.files:
            if name.endswith(".wav"):
                sound = (self._run_folder / SAMPLES).read(name)
                audio = Summary.Audio(encoded_audio_string=sound, content_type="audio/wav")
                self._add(Summary.Value(tag=f"{tag}_wav", audio=audio), sample.step)
            elif name.endswith(".png"):
                image = Summary.Image(encoded_image_string=(self._run_folder / SAMPLES).read(name))
                self._add(Summary.Value(tag=f"{tag}_png", image=image), sample.step)

    def log_event(self, event: Event) -> None:
        if event.kind in ("start", "resume", "rollback") and event.step is not None:
            restart = EventRecord(session_log=SessionLog(status=SessionLog.START))
            self._writer.file_writer.add_event(restart, event.step + 1)

    def finish(self, state: str, reason: str | None) -> None:
        self._writer.close()
        self._publish()

    def _add(self, value: Summary.Value, step: int) -> None:
        self._writer.file_writer.add_summary(Summary(value=[value]), step)

    def _publish(self) -> None:
        self._writer.flush()
        if not self._target.is_local:
            for name in self._local.names():
                self._target.write(name, self._local.read(name))


def _verbatim(text: str) -> str:
    """A Markdown code block, which TensorBoard shows as it is."""
    return textwrap.indent(text, "    ", lambda line: True)
