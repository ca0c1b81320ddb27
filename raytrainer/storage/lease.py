"""A lock for stores that have none: a claim that expires unless its holder renews it.

A contender writes its claim and then lists the others, so of two at least one sees the other. Ages are
differences of the store's own timestamps, and no two machines' clocks need agree. Whoever takes over an
expired claim marks it as revoked, which the old holder sees before it writes again.
"""

import contextlib
import logging
import math
import random
import threading
import time
import uuid
from collections.abc import Iterable, Iterator

from raytrainer.errors import RunFailed, UserError
from raytrainer.storage.bucket import Bucket

log = logging.getLogger(__name__)

LIFE_S = 20.0
_TRUSTED_SHARE, _RENEWED_SHARE = 0.6, 0.2
_REVOKED = ".revoked"
_HELD: list["_Lease"] = []


class LeaseLost(RunFailed):
    """This process was away for so long that another took its place."""


@contextlib.contextmanager
def lease(bucket: Bucket, key: str, wait_s: float) -> Iterator[None]:
    """Inside, `check_leases` guards all that lies beside `key`."""
    claim = _Lease(bucket, key)
    with contextlib.closing(claim):
        claim.acquire(math.inf if wait_s < 0 else wait_s)
        _HELD.append(claim)
        try:
            threading.Thread(target=claim.keep_renewing, name="lease", daemon=True).start()
            yield
        finally:
            _HELD.remove(claim)


def is_leased(bucket: Bucket, key: str) -> bool:
    """A reader writes nothing, so it has only its own clock to judge by."""
    return any(time.time() - renewed < LIFE_S for renewed in _claims(bucket, key)[0].values())


def revoke(bucket: Bucket, key: str, names: Iterable[str] | None = None) -> None:
    """End the named claims, or all. A holder that still lives sees it when it next renews its claim."""
    for name in _claims(bucket, key)[0] if names is None else names:
        bucket.put(f"{key}/{name}{_REVOKED}", b"")
        bucket.delete(f"{key}/{name}")


def check_leases(bucket: Bucket, key: str, wait: bool = True) -> None:
    """Call before changing `key`. Without `wait`, it raises only for a loss that is already known."""
    for held in list(_HELD):
        if held.bucket is bucket and key.startswith(held.guarded):
            held.check(wait)


def _claims(bucket: Bucket, key: str) -> tuple[dict[str, float], set[str]]:
    """When each standing claim was renewed, and the names of the revoked ones."""
    entries = bucket.list(key)
    revoked = {entry.name.removesuffix(_REVOKED) for entry in entries if entry.name.endswith(_REVOKED)}
    standing = (entry for entry in entries if entry.name.removesuffix(_REVOKED) not in revoked)
    return {entry.name: entry.modified for entry in standing}, revoked


class _Lease:
    """One process's claim on a key."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.bucket, self._key, self._name = bucket, key, uuid.uuid4().hex
        self.guarded = key[: key.rfind("/") + 1]
        self._trusted_until, self._lost = -math.inf, False
        self._renewing, self._closed = threading.Lock(), threading.Event()

    def acquire(self, wait_s: float) -> None:
        """A claim that is never renewed is waited out, however short `wait_s` is."""
        deadline, first_seen = time.monotonic() + wait_s, dict[str, float]()
        while True:
            began = time.monotonic()
            rivals, _ = self._claim()
            living = {name: at for name, (at, age) in rivals.items() if age <= LIFE_S}
            if not living:
                revoke(self.bucket, self._key, rivals)
                self._trusted_until = began + _TRUSTED_SHARE * LIFE_S
                return
            self.bucket.delete(f"{self._key}/{self._name}")
            self._name = uuid.uuid4().hex  # or a rival contender would take it for a renewal
            if not first_seen:
                log.warning("waiting to see whether the holder of %s/%s is alive", self.bucket, self._key)
            renewed = [at > first_seen.setdefault(name, at) for name, at in living.items()]
            if any(renewed) and time.monotonic() >= deadline:
                raise TimeoutError
            time.sleep(random.uniform(0.02, 0.06) * LIFE_S)

    def keep_renewing(self) -> None:
        while not self._closed.wait(_RENEWED_SHARE * LIFE_S) and not self._lost:
            with contextlib.suppress(RunFailed, UserError, OSError):  # the next write reports it
                self._renew()

    def check(self, wait: bool) -> None:
        while wait and not self._lost and time.monotonic() > self._trusted_until:
            if not self._renew():
                time.sleep(0.02 * LIFE_S)
        if self._lost:
            raise LeaseLost(
                f"another process took over {self.bucket}/{self.guarded.rstrip('/')} while this one was "
                "cut off from it, so this one writes no more"
            )

    def close(self) -> None:
        self._closed.set()
        with self._renewing, contextlib.suppress(RunFailed, UserError, OSError):  # it expires by itself
            self.bucket.delete(f"{self._key}/{self._name}")

    def _renew(self) -> bool:
        with self._renewing:
            if self._closed.is_set():
                return False
            began = time.monotonic()
            rivals, revoked = self._claim()
            self._lost = self._name in revoked
            # After a lapse, a rival may have found this claim expired, and be about to revoke it.
            doubted = time.monotonic() > self._trusted_until and any(
                age <= LIFE_S for _, age in rivals.values()
            )
            if not doubted:
                self._trusted_until = began + _TRUSTED_SHARE * LIFE_S
            return not doubted

    def _claim(self) -> tuple[dict[str, tuple[float, float]], set[str]]:
        """Write this claim. Returns each rival's time of renewal and age, and the revoked names."""
        self.bucket.put(f"{self._key}/{self._name}", b"")
        claims, revoked = _claims(self.bucket, self._key)
        now = claims.pop(self._name, -math.inf)
        return {name: (at, now - at) for name, at in claims.items()}, revoked
