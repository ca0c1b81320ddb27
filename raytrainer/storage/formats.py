"""The stored formats and their versioned manifests, which docs/formats.md describes.

A folder counts only once its manifest is there, so that is written last.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raytrainer.errors import UserError
from raytrainer.storage.folder import Folder

MANIFEST = "manifest.json"


class Damaged(UserError):
    """Stored files are not what their manifest describes."""


def _unreadable(where: str, error: OSError) -> UserError:
    """Only a missing file is damage. Other trouble may pass, and must not cost a checkpoint."""
    kind = Damaged if isinstance(error, FileNotFoundError | NotADirectoryError) else UserError
    return kind(f"cannot read {where} ({error.strerror})")


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _body(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in manifest.items() if key not in ("format", "version", "checksum")}


def _seal(fields: Mapping[str, Any]) -> str:
    return checksum(json.dumps(fields, sort_keys=True).encode())


@dataclass(frozen=True)
class Format:
    """A kind of stored folder, and the newest version of it that this release reads and writes."""

    name: str
    version: int
    file: str = MANIFEST
    sealed: bool = False
    """Whether `write` adds a checksum of the fields, which `read` confirms wherever it finds one."""
    remedy: str = ""
    """The end of the message about a damaged file."""

    def write(self, folder: Folder, fields: Mapping[str, Any]) -> None:
        if self.sealed:
            body = _body(json.loads(json.dumps(fields)))
            fields = {**body, "checksum": _seal(body)}
        folder.write_json(self.file, {"format": self.name, "version": self.version, **fields})

    def read(self, folder: Folder) -> dict[str, Any]:
        where = f"{folder}/{self.file}"
        try:
            manifest = folder.read_json(self.file)
            name, version = manifest["format"], int(manifest["version"])
        except OSError as error:
            raise _unreadable(where, error) from None
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"{where} is damaged, or was not written by raytrainer{self.remedy}") from None
        if name != self.name:
            raise Damaged(f"{folder} holds {name}, where {self.name} is needed")
        if version > self.version:
            raise UserError(
                f"{folder} is {name} version {version}, and this release reads up to "
                f"version {self.version}; upgrade raytrainer"
            )
        if self.sealed and "checksum" in manifest and manifest["checksum"] != _seal(_body(manifest)):
            raise Damaged(f"{where} does not match its checksum{self.remedy}")
        return manifest

    def is_in(self, folder: Folder) -> bool:
        try:
            return folder.read_json(self.file)["format"] == self.name
        except (OSError, ValueError, KeyError, TypeError):
            return False

    def commit(
        self,
        folder: Folder,
        files: Mapping[str, bytes],
        fields: Mapping[str, Any],
        written: Mapping[str, str] | None = None,
    ) -> None:
        """Write `files`, then a manifest with a checksum of each file and of `fields`.

        `written` holds the checksums of files that are there already.
        """
        folder.remove(self.file)
        for name, content in files.items():
            folder.write(name, content)
        checksums = {name: checksum(content) for name, content in files.items()}
        body = {**fields, "files": {**checksums, **(written or {})}}
        self.write(folder, {**body, "checksum": _seal(body)})

    def read_committed(self, folder: Folder) -> dict[str, Any]:
        """The fields of a manifest that `commit` wrote, once their checksum is confirmed."""
        manifest = self.read(folder)
        if manifest.get("checksum") != _seal(body := _body(manifest)):
            raise Damaged(f"{folder}/{self.file} does not match its checksum")
        return body


def read_checked(folder: Folder, manifest: Mapping[str, Any], name: str) -> bytes:
    """One committed file, once its checksum is confirmed."""
    try:
        content = folder.read(name)
    except OSError as error:
        raise _unreadable(f"{folder}/{name}", error) from None
    if checksum(content) != manifest["files"].get(name):
        raise Damaged(f"{folder}/{name} does not match its checksum")
    return content


DATA = Format("raytrainer-data", 2, sealed=True, remedy="; remove the folder and prepare the data again")
MODEL = Format("raytrainer-model", 2)
RUN = Format("raytrainer-run", 2, file="state.json")
SWEEP = Format(
    "raytrainer-sweep",
    2,
    file="sweep.json",
    sealed=True,
    remedy="; its trials still work as runs, and raytrainer tune --fresh starts a new sweep",
)
HF_EXPORT = Format("raytrainer-hf", 2, file="raytrainer.json")
