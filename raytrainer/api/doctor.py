"""Checks whether this machine, or each node of a cluster, is ready to train."""

import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from raytrainer.api.runs import cache_for
from raytrainer.config import Config
from raytrainer.config.loading import ConfigLike, as_config
from raytrainer.health.access import check_access, shared_probes
from raytrainer.health.check import Check, guarded
from raytrainer.health.host import REINSTALL, check_host
from raytrainer.storage.folder import Probe
from raytrainer.training.run_dir import choose_folder


def doctor(
    config: ConfigLike = None, *, on_check: Callable[[Check], None] = lambda check: None
) -> list[Check]:
    """Check this machine, and each node of the cluster that a run would join, for training with `config`.

    `on_check` gets each result as soon as it is known. Of outside hosts, only the buckets that `config`
    names are contacted. With `run.workers` 0, Ray is not started.
    """
    checks: list[Check] = []
    for check in _checks(as_config(config), checks):
        checks.append(replace(check, where=check.where or socket.gethostname()))
        on_check(checks[-1])
    return checks


def _checks(config: Config, so_far: list[Check]) -> Iterator[Check]:
    yield from check_host(config.run)
    yield from guarded("storage", partial(_check_run, config, so_far), "check run.dir and data.path")


def _check_run(config: Config, so_far: list[Check]) -> Iterator[Check]:
    run = choose_folder(config, fresh=False)
    with cache_for(config, run):
        yield from check_access(config, run)
    if config.run.workers == 0:
        yield from guarded("device", partial(_check_here, config), REINSTALL)
        yield Check("all-reduce", "skipped", "with run.workers 0 there is one process, and no Ray")
        return
    with shared_probes(config, run) as probes:
        remedy = "see Ray's own output with --run.ray_logs, or train without Ray with --run.workers 0"
        yield from guarded("Ray", partial(_check_on_ray, config, probes, so_far), remedy)


def _check_here(config: Config) -> Iterator[Check]:
    from raytrainer.api.runners import local_device
    from raytrainer.health.device import check_device

    return check_device(config, local_device(config).type)


def _check_on_ray(config: Config, probes: Sequence[Probe], own: Sequence[Check]) -> Iterator[Check]:
    from raytrainer.cluster.health import check_cluster

    return check_cluster(config, probes, list(own))
