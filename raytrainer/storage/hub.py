"""Repositories on the Hugging Face Hub: telling their names from paths, and fetching their files."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raytrainer.errors import UserError

_SCHEME = "hf://"
_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".json", ".yaml", ".safetensors")


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str | None = None

    @classmethod
    def named_by(cls, location: str | os.PathLike[str]) -> Self | None:
        """The repository `OWNER/NAME[@REVISION]`, unless it reads as a path: a typo must not go online."""
        if not isinstance(location, str) or not (match := _NAME.fullmatch(location.removeprefix(_SCHEME))):
            return None
        is_path = (
            match["owner"] == "runs" or Path(match["owner"]).exists() or location.endswith(_FILE_SUFFIXES)
        )
        if is_path and not location.startswith(_SCHEME):
            return None
        return cls(match["repo"], match["revision"])

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")

    def fetch(self, files: Sequence[str]) -> Path:
        """A cached folder, named after its commit, with those of `files` that the repository has."""
        from huggingface_hub import errors, snapshot_download
        from huggingface_hub.utils import tqdm

        class SlowOnly(tqdm):
            """Files that are already cached need no progress bar."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "delay": 2})

        try:
            return Path(
                snapshot_download(
                    self.name, revision=self.revision, allow_patterns=list(files), tqdm_class=SlowOnly
                )
            )
        except errors.GatedRepoError:
            reason = "it is gated; accept its terms on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            reason = "the Hugging Face repository has no such revision"
        except errors.RepositoryNotFoundError:
            reason = (
                "there is no such path, and no such Hugging Face repository (a private one needs HF_TOKEN)"
            )
        except Exception as error:  # the Hub client has no common base for network and access errors
            reason = f"there is no such path, and Hugging Face did not deliver it ({type(error).__name__})"
        raise UserError(reason)
