"""The commands `train` and `resume`, and what they say when a run ends."""

import argparse
import fnmatch
import shlex
import signal

from raytrainer.cli.arguments import Parser
from raytrainer.config import Config, load_config
from raytrainer.stdio import echo
from raytrainer.storage import Folder
from raytrainer.storage.checkpoints import committed, untrained_warning
from raytrainer.training.run_dir import RunStatus, read_config


def train_arguments(parser: Parser) -> None:
    parser.add_config()
    parser.add_argument("--fresh", action="store_true", help="start a new run beside an existing one")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the run's size and memory, and start nothing"
    )
    parser.add_argument("--profile", action="store_true", help="short for --train.profile")
    add_allow_change(parser)
    parser.add_keys()


def run_train(args: argparse.Namespace) -> int:
    config = load_config(args.config, args.keys | ({"train.profile": True} if args.profile else {}))
    if args.dry_run:
        from raytrainer.api.dry_run import dry_run

        echo(str(dry_run(config)))
        return 0
    from raytrainer.api.runs import train

    return conclude(
        train(
            config,
            fresh=args.fresh,
            allow_change=args.allow_change,
            callbacks=args.callbacks,
            trackers=args.trackers,
        )
    )


def resume_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "--reset",
        choices=["optimizer", "schedule", "both"],
        help="clear the optimizer and the guards' windows, or start the schedule again from step 0",
    )
    add_allow_change(parser)
    parser.add_keys()


def run_resume(args: argparse.Namespace) -> int:
    from raytrainer.api.runs import resume

    return conclude(
        resume(
            args.run,
            args.keys,
            allow_change=args.allow_change,
            callbacks=args.callbacks,
            trackers=args.trackers,
            reset=args.reset,
        )
    )


def add_allow_change(parser: Parser) -> None:
    parser.add_argument(
        "--allow-change",
        metavar="KEY,...",
        type=lambda text: text.split(","),
        action="extend",
        default=[],
        help="keys or sections that may differ from the existing run's",
    )


def suggest_uses(folder: str, config: Config, chats: bool = False) -> None:
    from raytrainer.tasks import task_class

    sample = f"sample {folder} {task_class(config.task.name).sample_flags}".rstrip()
    echo(f"  raytrainer {f'chat {folder}' if chats else sample}")
    echo(f"  raytrainer report {folder}")


def _chats(run: Folder, config: Config) -> bool:
    """Whether the run's model has a chat template."""
    from raytrainer.model.io import read_tokenizer
    from raytrainer.tasks import task_class
    from raytrainer.tasks.text import TextTask

    if not issubclass(task_class(config.task.name), TextTask):
        return False
    return bool(getattr(read_tokenizer(*next(committed(run))), "chat_template", None))


def _conclude_untrained(run: Folder, config: Config) -> None:
    last = shlex.quote(next(committed(run))[0].as_typed())
    echo("\nWARNING: TRAINING DID NOT HELP. Every command takes this run for the model from before training.")
    echo("Try a lower optim.lr or more data. To use the last checkpoint all the same:")
    echo(f"  raytrainer {'chat' if _chats(run, config) else 'sample'} {last}")
    echo(f"  raytrainer export {last} --out DIR")


def conclude(status: RunStatus) -> int:
    """Say how the run ended and what to try next. Returns the exit status."""
    folder = Folder.at(status.dir)
    run = shlex.quote(folder.as_typed())
    if status.state == "stopped":
        echo(
            f"Stopped by {status.reason}, saved at step {status.saved_step or 0} of {status.steps}. To go on:"
        )
        echo(f"  raytrainer resume {run}")
        number = getattr(signal, status.reason or "", None)
        return 128 + number if number else 0

    samples = folder / "samples"
    for name in fnmatch.filter(samples.names(), f"step-{status.step:08d}-*"):
        is_text = name.endswith(".txt")
        echo(f"\n{samples.read(name).decode(errors='replace')}\n" if is_text else f"sample: {samples / name}")
    best = (
        ""
        if status.best_loss is None
        else f" Best validation loss {status.best_loss:.4f}, at step {status.best_step}."
    )
    early = status.step < status.steps
    if early and status.reason:
        echo(f"Ended by {status.reason}.")
    echo(f"Finished {f'{status.step} of ' if early else ''}{status.steps} steps in {run}.{best}", end=" ")
    config = read_config(folder)
    if untrained_warning(folder):
        _conclude_untrained(folder, config)
        return 0
    is_past_best = status.best_step is not None and status.best_step < status.step
    if is_past_best:
        echo(
            "\nIt has not improved since, so more steps are unlikely to help. If training loss kept falling,"
        )
        echo("the model is overfitting: try more data, model.dropout or a smaller model.", end=" ")
    echo("Next:")
    suggest_uses(run, config, _chats(folder, config))
    echo(f"  raytrainer eval {run}")
    if not (is_past_best or early):
        echo(f"  raytrainer resume {run} --train.steps {2 * status.steps}")
    if not config.data.paths():
        echo("  raytrainer train --data.path YOUR_FILES")
    return 0
