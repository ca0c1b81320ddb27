"""All listeners of one command as one, and the record of how its run began and ended."""

import contextlib
from collections.abc import Iterator

from raytrainer.errors import Diverged
from raytrainer.storage.hub import HubWriter
from raytrainer.training.job import Job
from raytrainer.training.journal import Journal
from raytrainer.training.listeners.hub_push import HubPush
from raytrainer.training.listeners.wandb_log import WandbLog
from raytrainer.training.messages import Listener, Message, Started
from raytrainer.training.run_folder import CONFIG, RunState


@contextlib.contextmanager
def attending(
    job: Job, state: RunState, display: Listener, repository: HubWriter | None = None
) -> Iterator[Listener]:
    """Yields the listener for the run's messages. The caller sets `state.state` when the run ends well."""
    folder = job.folder
    state.state, state.reason, state.config = "running", None, job.config.nested()
    folder.write(CONFIG, job.config.to_yaml().encode())
    state.write(folder)
    wandb = WandbLog(job.config, folder, state.id) if job.config.wandb.enabled else None
    hub = HubPush(job.config.hub, repository, Journal(folder, display)) if repository else None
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
            Journal(folder, lambda message: None).event(state.state, said)
        if wandb:
            wandb.close(failure=state.reason if state.state in ("diverged", "failed") else None)
        if hub:
            hub.close(finished=state.state == "finished")
