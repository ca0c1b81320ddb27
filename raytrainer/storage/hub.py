"""Repositories on the Hugging Face Hub: telling their names from paths, reading them and writing them."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder

CARD = "README.md"
_SCHEME = "hf://"
_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
_DATASETS = "hf://datasets/"
_DATASET = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/\w+/[\w.-]+|[\w.-]+))?(?:/(?P<path>.*))?", re.ASCII
)
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".json", ".yaml", ".safetensors")
_OUT_OF_STORAGE = re.compile(r"\bquota\b|\bstorage (limit|space|patterns)", re.IGNORECASE)
_RATE_LIMITED = "the Hub has had too many requests from this account or address; try again in some minutes"


def is_dataset(location: object) -> bool:
    """Whether a location is that of a data set on the Hub."""
    return isinstance(location, str) and location.startswith(_DATASETS)


def absolute_location(data: str | os.PathLike[str]) -> str:
    """The location of some data, in a form that means the same everywhere."""
    return str(data).rstrip("/") if is_dataset(data) else str(Folder.at(data))


@dataclass(frozen=True)
class HubRepo:
    """A repository to download from."""

    name: str
    revision: str | None = None
    kind: str = "model"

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

    @classmethod
    def dataset_at(cls, location: str) -> tuple[Self, str]:
        """The repository of `hf://datasets/OWNER/NAME[@REVISION][/PATH]`, and the path."""
        if not (match := _DATASET.fullmatch(location.removeprefix(_DATASETS))):
            raise UserError(f"a data set on the Hub is written {_DATASETS}OWNER/NAME")
        return cls(match["repo"], match["revision"], "dataset"), (match["path"] or "").strip("/")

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

            def display(self, *args: Any, **options: Any) -> Any:
                """A new description would draw the bar in spite of the delay."""
                return self.format_dict["elapsed"] >= 2 and super().display(*args, **options)

        token, no_path = hub_token(), "there is no such path, and " if self.kind == "model" else ""
        try:
            return Path(
                snapshot_download(
                    self.name,
                    repo_type=self.kind,
                    revision=self.revision,
                    allow_patterns=list(files),
                    tqdm_class=SlowOnly,
                    token=token,
                )
            )
        except errors.GatedRepoError:
            reason = "it is gated; accept its terms on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            reason = "the Hugging Face repository has no such revision"
        except errors.RepositoryNotFoundError:
            reason = f"{no_path or 'there is '}no such Hugging Face repository (a private one needs HF_TOKEN)"
        except Exception as error:  # the Hub client has no common base for network and access errors
            reason = f"{no_path}Hugging Face did not deliver it ({type(error).__name__})"
            reason = _RATE_LIMITED if _status_and_text(error)[0] == 429 else reason
        raise UserError(reason)


class HubWriter:
    """A repository that the user's token may write to. No error that it raises holds the token."""

    def __init__(self, name: str, token: str) -> None:
        from huggingface_hub import HfApi

        self.name = name
        self._api = HfApi(token=token)

    @classmethod
    def open(cls, name: str, private: bool) -> Self:
        """Creates the repository if need be, since only that proves that the token can."""
        if not (match := _NAME.fullmatch(name)) or match["revision"]:
            raise UserError(f"a Hub repository is named OWNER/NAME, not {name!r}")
        if (token := hub_token()) is None:
            raise UserError(f"pushing to {name} needs a token; set HF_TOKEN in the environment or in .env")
        writer = cls(name, token)
        with writer._explained():
            writer._api.whoami()
            writer._api.create_repo(name, private=private, exist_ok=True)
            writer._api.auth_check(name, write=True)
        return writer

    def files(self) -> list[str]:
        with self._explained():
            return self._api.list_repo_files(self.name)

    def commit(self, files: Mapping[str, bytes], remove: Sequence[str], message: str) -> str:
        """All of it or nothing. Returns the commit's hash."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        operations: list[Any] = [*additions, *map(CommitOperationDelete, remove)]
        with self._explained():
            return self._api.create_commit(self.name, operations, commit_message=message).oid

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its text is searched but never shown, as it may quote a header
            status, said = _status_and_text(error)
            reasons = {
                401: "the Hub does not accept the token; check HF_TOKEN",
                403: "the token may not write there; use one with write access",
                413: "a file is larger than the Hub takes",
                429: _RATE_LIMITED,
            }
            failure = f"HTTP {status}" if status else type(error).__name__
            reason = reasons.get(status or 0, f"the request failed ({failure}); try again later")
            if status != 429 and _OUT_OF_STORAGE.search(said):
                reason = "the account's storage quota on the Hub is used up; free some of it, or raise it"
            raise UserError(f"cannot push to {self.name}: {reason}") from None


def _status_and_text(error: BaseException | None) -> tuple[int | None, str]:
    """The Hub's answer behind an error of its client, which wraps some and takes others from a 200."""
    said = ""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status, getattr(error, "server_message", None) or ""
        said, error = f"{said} {error}", error.__cause__
    return None, said


def hub_token() -> str | None:
    """From HF_TOKEN, else from `.env` in the current folder, else from `hf auth login`."""
    from dotenv import dotenv_values
    from huggingface_hub import get_token

    token = os.environ.get("HF_TOKEN") or dotenv_values(".env").get("HF_TOKEN") or get_token()
    if token and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise UserError("HF_TOKEN holds spaces or other characters that no token has; copy it again")
    return token or None
