"""What the commands that train share: one flag, and their last words."""

import fnmatch
import shlex
import signal

from raytrainer.cli.arguments import Parser
from raytrainer.config import Config
from raytrainer.storage import Folder
from raytrainer.training.run_folder import read_config
from raytrainer.training.status import RunStatus


def add_allow_change(parser: Parser) -> None:
    parser.add_argument(
        "--allow-change",
        metavar="KEY,...",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        help="keys or sections that may differ from the existing run's",
    )


def suggest_uses(folder: str, config: Config) -> None:
    from raytrainer.tasks import task_class

    print(f"  raytrainer sample {folder} {task_class(config.task.name).sample_flags}".rstrip())
    print(f"  raytrainer report {folder}")


def conclude(status: RunStatus) -> int:
    """Say how the run ended and what to try next. Returns the exit status."""
    folder = Folder.at(status.dir)
    run = shlex.quote(folder.as_typed())
    if status.state == "stopped":
        print(
            f"Stopped by {status.reason}, saved at step {status.saved_step or 0} of {status.steps}. To go on:"
        )
        print(f"  raytrainer resume {run}")
        number = getattr(signal, status.reason or "", None)
        return 128 + number if number else 0

    from raytrainer.training.listeners.display import printable

    samples = folder / "samples"
    for name in fnmatch.filter(samples.names(), f"step-{status.step:08d}-*"):
        is_text = name.endswith(".txt")
        print(f"\n{printable(samples.read(name).decode())}\n" if is_text else f"sample: {samples / name}")
    best = (
        ""
        if status.best_loss is None
        else f" Best validation loss {status.best_loss:.4f}, at step {status.best_step}."
    )
    print(f"Finished {status.steps} steps in {run}.{best} Next:")
    config = read_config(folder)
    suggest_uses(run, config)
    print(f"  raytrainer eval {run}")
    print(f"  raytrainer resume {run} --train.steps {2 * status.steps}")
    if not config.data.paths():
        print("  raytrainer train --data.path YOUR_FILES")
    return 0
