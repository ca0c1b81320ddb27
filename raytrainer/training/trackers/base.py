"""All listeners of one command as one, and the record of how its run began and ended."""

import contextlib
from collections.abc import Iterator

from raytrainer.errors import Diverged
from raytrainer.storage.hub import HubWriter
from raytrainer.training.messages import Listener, Message, Started
from raytrainer.training.run_dir import CONFIG, RunState
from raytrainer.training.run_logger import RunLogger
from raytrainer.training.spec import TrainSpec
from raytrainer.training.trackers.hub import HubTracker
from raytrainer.training.trackers.wandb import WandbTracker


@contextlib.contextmanager
def tracking(
    spec: TrainSpec, state: RunState, display: Listener, repository: HubWriter | None = None
) -> Iterator[Listener]:
    """Yields the listener for the run's messages. The caller sets `state.state` when the run ends well."""
    folder = spec.folder
    state.state, state.reason, state.config = "running", None, spec.config.nested()
    folder.write(CONFIG, spec.config.to_yaml().encode())
    state.write(folder)
    wandb = WandbTracker(spec.config, folder, state.id) if spec.config.wandb.enabled else None
    hub = HubTracker(spec.config.hub, repository, RunLogger(folder, display)) if repository else None
    listeners: list[Listener] = [display, *([wandb] if wandb else []), *([hub] if hub else [])]

    def listen(message: Message) -> None:
        if isinstance(message, Started):
            state.starts += 1
            state.write(folder)
        for listener in listeners:
            listener(message)

    try:
        yield listen
    except KeyboardInterrupt:
        state.state, state.reason = "stopped", "quit without saving"
        wandb = hub = None  # at once means without waiting for an upload
        raise
    except Exception as error:
        state.state, state.reason = "diverged" if isinstance(error, Diverged) else "failed", str(error)
        raise
    finally:
        with contextlib.suppress(OSError):  # on a full disk, the first error is the one to report
            state.write(folder)
            said = f"{state.state}: {state.reason}" if state.reason else state.state
            RunLogger(folder, lambda message: None).event(state.state, said)
        if wandb:
            wandb.close(failure=state.reason if state.state in ("diverged", "failed") else None)
        if hub:
            hub.close(finished=state.state == "finished")
