"""What a MODEL stands for."""

import logging
import os

from raytrainer.errors import UserError
from raytrainer.model.stored import StoredModel
from raytrainer.storage import MANIFEST, Damaged, Folder
from raytrainer.storage.checkpoints import best_first
from raytrainer.storage.formats import RUN

log = logging.getLogger(__name__)


def read_model(location: str | os.PathLike[str], optimizer: bool = False) -> StoredModel:
    """A run folder (its best checkpoint), a checkpoint or an export."""
    folder = Folder.at(location)
    if RUN.is_in(folder):
        return _read_run(folder, optimizer)
    if folder.has(MANIFEST):
        return StoredModel.read(folder, optimizer)
    raise UserError(f"{location} is not a run folder, a checkpoint or an export")


def _read_run(run: Folder, optimizer: bool) -> StoredModel:
    RUN.read(run)
    for checkpoint in best_first(run):
        try:
            return StoredModel.read(checkpoint, optimizer)
        except Damaged as damage:
            log.warning("%s, so another checkpoint is used", damage)
    raise UserError(f"the run {run} has no whole checkpoint yet")
