"""Writes the report of runs or of a sweep."""

import os

from raytrainer.errors import UserError
from raytrainer.reporting.rendering import SIGNATURE
from raytrainer.reporting.runs_page import runs_page
from raytrainer.storage import Folder, output_folder
from raytrainer.storage.checkpoints import best_trial, is_run
from raytrainer.storage.folder import write_file
from raytrainer.storage.formats import SWEEP

DEFAULT_OUT = "report.html"


def report(
    *runs: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    compare: str | os.PathLike[str] | None = None,
) -> str:
    """Write one self-contained HTML page, and return where it is.

    Several runs are overlaid. A sweep gets a page of its own, or among others stands for its best trial.
    `out` is report.html in the current folder, unless it is given. `compare` is a model whose bits per byte
    on each run's held-out text are measured, and shown beside the run's.
    """
    if not runs:
        raise UserError("name at least one run or sweep folder to report on")
    target = _target(out)
    folders = list({str(folder): folder for folder in map(output_folder, runs)}.values())
    try:
        page = _page(folders, compare)
    except OSError as error:
        raise UserError(f"cannot read {error.filename or folders[0]} ({error.strerror})") from None
    write_file(str(target), page)
    return str(target)


def _page(folders: list[Folder], compare: str | os.PathLike[str] | None) -> bytes:
    if len(folders) == 1 and folders[0].has(SWEEP.file):
        if compare is not None:
            raise UserError(
                f"--compare is for runs; name a trial, such as {best_trial(folders[0]).as_typed()}"
            )
        from raytrainer.reporting.sweep_page import sweep_page  # it loads torch, which runs never need

        return sweep_page(folders[0])
    runs = list({str(run): run for run in map(_as_run, folders)}.values())
    if compare is None:
        return runs_page(runs)
    from raytrainer.api.evaluation import measure_yardsticks  # this loads torch too

    return runs_page(runs, lambda run: measure_yardsticks(str(run), compare))


def _as_run(folder: Folder) -> Folder:
    if folder.has(SWEEP.file):
        return best_trial(folder)
    if not is_run(folder) and any(is_run(folder / name) for name in folder.names()):
        raise UserError(f"{folder} holds runs; name those that you want, as in {folder.as_typed()}/*")
    return folder


def _target(out: str | os.PathLike[str] | None) -> Folder:
    target = output_folder(out or DEFAULT_OUT)
    if not target.name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out takes a file that ends in .html, not {out}")
    if out is None and target.exists() and not _is_report(target):
        raise UserError(f"{target} exists and is not a report; name a file with --out")
    return target


def _is_report(target: Folder) -> bool:
    try:
        with target.parent.open(target.name) as file:
            return SIGNATURE.encode() in file.read(1000)
    except OSError:
        return False
