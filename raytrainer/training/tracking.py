"""The command's side of a run: it records how the run began and ended, and feeds the trackers."""

import contextlib
from collections.abc import Iterator, Sequence
from pkgutil import resolve_name

from raytrainer.config import Config
from raytrainer.errors import Diverged, UserError
from raytrainer.storage.folder import explaining_full_disk
from raytrainer.training.messages import STOP, Event, Listener, Message, Saved, Started
from raytrainer.training.run_dir import RunState, require_in_place, was_moved, write_config
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trackers.base import CompositeTracker, RunInfo, Tracker

# By config section: the class, which is imported only if it is wanted, and what provides its library.
_TRACKERS = {
    "wandb": ("WandbTracker", "wandb"),
    "tensorboard": ("TensorBoardTracker", "tensorboardx"),
    "mlflow": ("MlflowTracker", "'raytrainer[mlflow]'"),
}


def configured_trackers(config: Config) -> list[Tracker]:
    """The experiment trackers that the config turns on."""
    trackers = []
    for section, (tracker, install) in _TRACKERS.items():
        if getattr(config, section).enabled:
            try:
                trackers.append(resolve_name(f"raytrainer.training.trackers.{section}:{tracker}")())
            except ImportError as error:
                raise UserError(f"{section}.enabled needs {error.name}; pip install {install}") from None
    return trackers


@contextlib.contextmanager
def tracking(
    spec: TrainSpec, state: RunState, listener: Listener, trackers: Sequence[Tracker] = ()
) -> Iterator[Listener]:
    """Yield the receiver of rank 0's messages, which passes each to `listener` and to the trackers.

    The caller sets `state.state` when the run ends well.
    """
    folder, tracker = spec.folder, CompositeTracker([*configured_trackers(spec.config), *trackers])
    state.state, state.reason, state.config = "running", None, spec.config.nested()
    state.write(folder)
    write_config(folder, spec.config)
    tracker.load_state_dict(state.trackers)
    tracker.start(RunInfo(state.id, folder, spec.config))

    def write_state() -> None:
        state.trackers = tracker.state_dict()
        if not was_moved(folder):
            state.write(folder)

    def receive(message: Message) -> None:
        if isinstance(message, Started):
            state.starts += 1
            write_state()
        elif isinstance(message, Saved) and not state.has_checkpoint:
            state.has_checkpoint = True
            write_state()
        elif isinstance(message, Event) and message.kind == STOP:
            state.reason = message.text
        listener(message)
        tracker.on_message(message)

    quits = False
    try:
        with explaining_full_disk(folder):
            try:
                yield receive
            finally:  # a moved folder shows as any of many errors
                require_in_place(folder)
    except KeyboardInterrupt:
        state.state, state.reason, quits = "stopped", "quit without saving", True
        raise
    except Exception as error:
        state.state, state.reason = "diverged" if isinstance(error, Diverged) else "failed", str(error)
        raise
    finally:
        with contextlib.suppress(OSError):  # on a full disk, the first error is the one to report
            write_state()
            said = f"{state.state}: {state.reason}" if state.reason else state.state
            RunLogger(folder, lambda message: None).event(state.state, said)
        if not quits:  # at once means without waiting for an upload
            tracker.finish(state.state, state.reason)
