"""Checks of what a config names: its folders, its data, and the keys of its services.

A key is only looked for. It is never shown, and never sent anywhere to be tried.
"""

import contextlib
import netrc
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from raytrainer.config import Config
from raytrainer.data.corpus import Corpus
from raytrainer.data.files import find_files
from raytrainer.data.sources import is_prepared
from raytrainer.errors import UserError
from raytrainer.health.check import Check, counted, guarded, in_bytes
from raytrainer.storage import MANIFEST, Folder, cache_folder
from raytrainer.storage.folder import PARTIAL, Probe, require_visible
from raytrainer.storage.hub import HubRepo, hub_token, is_dataset

_WRITTEN_BYTES, _LEAST_FREE_BYTES = 2**23, 5 * 10**9
_FULLEST = 0.95  # beyond which Ray refuses to put objects on a disk


def check_access(config: Config, run: Folder) -> Iterator[Check]:
    """`run` is the run's folder, which is not created."""
    yield from guarded("keys", lambda: _keys(config, run), "set the keys in the environment")
    for option, folder in {"run.dir": run, "RAYTRAINER_CACHE": cache_folder()}.items():
        yield from guarded("storage", partial(_writable, folder, option), f"choose another {option}")
    yield from check_scratch()
    for path in config.data.paths():
        yield from guarded("data", partial(_data, path), "name a file or a folder of data")
    if config.init.model:
        yield from guarded("model", partial(_model, config.init.model), "name another init.model")
    for source in config.eval.benchmarks:
        yield from guarded("benchmark", partial(_benchmark, config, source), "name another benchmark")


def check_scratch() -> Iterator[Check]:
    """Ray keeps its logs there, and an upload passes through it."""
    return guarded("storage", partial(_writable, Folder.at(tempfile.gettempdir()), "TMPDIR"), "set TMPDIR")


@contextlib.contextmanager
def shared_probes(config: Config, run: Folder) -> Iterator[list[Probe]]:
    """What every node must see: a new file where the run will be, any prepared data, and init.model."""
    probes = [(Folder.at(path), MANIFEST) for path in config.data.paths() if _is_ready(path)]
    if config.init.model and Path(config.init.model).exists():
        probes.append((Folder.at(config.init.model), ""))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, UserError):  # check_access has said so
            name = (folder := _nearest(run)).write_probe()
            stack.callback(folder.remove, name)
            probes.append((folder, name))
        yield probes


def check_visible(probes: Sequence[Probe]) -> Iterator[Check]:
    def look(probe: Probe) -> Iterator[Check]:
        require_visible([probe])
        yield Check("storage", "ok", f"it sees {probe[0]}")

    for probe in probes:
        yield from guarded("storage", partial(look, probe), "mount it on every node")


def _is_ready(path: str) -> bool:
    with contextlib.suppress(UserError):
        return is_prepared(path)
    return False


def _nearest(folder: Folder) -> Folder:
    """The folder, or on a disk the one that it would be created in."""
    while folder.is_local and not folder.path.exists():
        folder = folder.parent
    return folder


def _writable(wanted: Folder, option: str) -> Iterator[Check]:
    folder, content = _nearest(wanted), os.urandom(_WRITTEN_BYTES)
    folder.require_writable(option)
    name, began = f".doctor-{uuid.uuid4().hex[:8]}{PARTIAL}", time.perf_counter()
    try:
        folder.write(name, content)
        found = f"{option} {wanted}: writes {in_bytes(len(content) / (time.perf_counter() - began))}/s"
        if folder.read(name) != content:
            raise UserError(f"{folder} gives back other bytes than were written; choose another {option}")
        if folder.is_local:
            with folder.lock(name, wait_s=0):  # some network file systems have no locks
                pass
    finally:
        folder.remove(name)
    if not folder.is_local:
        yield Check("storage", "ok", found)
        return
    room = shutil.disk_usage(folder.path)
    found += f", {in_bytes(room.free)} free"
    if room.free < _LEAST_FREE_BYTES or (option == "TMPDIR" and room.used > _FULLEST * room.total):
        yield Check("storage", "warning", found, f"make room there, or choose another {option}")
    else:
        yield Check("storage", "ok", found)


def _data(path: str) -> Iterator[Check]:
    if is_dataset(path):
        yield Check("data", "skipped", f"{path} is downloaded when it is first used")
    elif is_prepared(path):
        corpus = Corpus.open(Folder.at(path))
        yield Check("data", "ok", f"{path}: prepared, {corpus.token_count('train'):,} tokens to train on")
    elif files := find_files([path]):
        yield Check(
            "data",
            "ok",
            f"{path}: {counted(len(files), 'file')}, {in_bytes(sum(file.size for file in files))}",
        )
    else:
        yield Check("data", "failed", f"{path} holds no files", "name a file or a folder of data")


def _model(location: str) -> Iterator[Check]:
    if HubRepo.named_by(location):
        yield Check("model", "skipped", f"{location} is downloaded when it is first used")
    elif Folder.at(location).exists():
        yield Check("model", "ok", f"{location} is there")
    else:
        remedy = "name a run, an export or a Hugging Face model"
        yield Check("model", "failed", f"init.model {location} does not exist", remedy)


def _benchmark(config: Config, source: str) -> Iterator[Check]:
    from raytrainer.evaluation.benchmarks.named import find_named  # these import torch, which may be broken
    from raytrainer.evaluation.benchmarks.prompts import load_benchmarks

    if find_named(source):
        yield Check("benchmark", "skipped", f"{source} is downloaded when it is first used")
    else:
        (benchmark,) = load_benchmarks(replace(config.eval, benchmarks=(source,)))
        yield Check("benchmark", "ok", f"{source}: {counted(len(benchmark.items), 'item')}")


def _keys(config: Config, run: Folder) -> Iterator[Check]:
    places = [str(run), str(cache_folder()), *config.data.paths(), config.init.model or ""]
    checks = [_wandb_key()] if config.wandb.enabled else []
    if config.hub.repo or any(map(is_dataset, places)) or HubRepo.named_by(config.init.model or ""):
        checks.append(_hub_key(needed=bool(config.hub.repo)))
    if any(place.lower().startswith("s3://") for place in places):
        checks.append(_s3_keys())
    if any(place.lower().startswith("gs://") for place in places):
        checks.append(_google_key())
    yield from checks or [Check("keys", "ok", "this config needs none")]


def _wandb_key() -> Check:
    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "disabled", "dryrun"):
        return Check("keys", "ok", f"W&B: WANDB_MODE is {mode}, which needs none")
    if os.environ.get("WANDB_API_KEY"):
        return Check("keys", "ok", "W&B: WANDB_API_KEY is set")
    host = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    with contextlib.suppress(OSError, netrc.NetrcParseError):  # whose message may quote a password
        if host in netrc.netrc(os.environ.get("NETRC")).hosts:
            return Check("keys", "ok", "W&B: logged in")
    return Check("keys", "failed", "W&B: wandb.enabled has no key", "set WANDB_API_KEY, or run wandb login")


def _hub_key(needed: bool) -> Check:
    if hub_token():
        return Check("keys", "ok", "Hugging Face: there is a token")
    if needed:
        return Check(
            "keys", "failed", "Hugging Face: hub.repo has no token", "set HF_TOKEN, or run hf auth login"
        )
    return Check("keys", "ok", "Hugging Face: no token, which only what is private or gated needs")


def _s3_keys() -> Check:
    pair = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    missing = [name for name in pair if not os.environ.get(name)]
    if len(missing) == 1:
        return Check("keys", "failed", f"S3: {missing[0]} is not set", "set both keys, or neither")
    if missing:
        return Check("keys", "ok", "S3: none in the environment, so a profile or the machine's role is used")
    if os.environ.get("AWS_SESSION_TOKEN"):
        remedy = "give a run that may outlast them a profile or a role"
        return Check(
            "keys", "warning", "S3: session keys, which cannot be renewed in the environment", remedy
        )
    return Check("keys", "ok", f"S3: {' and '.join(pair)} are set")


def _google_key() -> Check:
    name = "GOOGLE_APPLICATION_CREDENTIALS"
    if not (file := os.environ.get(name)):
        return Check("keys", "ok", f"Google: no {name}, so gcloud's login or the machine's account is used")
    if os.path.isfile(file):  # noqa: PTH113  (it may hold the key itself, and be too long for a name)
        return Check("keys", "ok", f"Google: {name} names a file")
    return Check("keys", "failed", f"Google: {name} names no file", "set it to the path of a key file")
