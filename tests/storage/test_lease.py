import threading
import time

import pytest

from raytrainer.storage import Folder, lease
from raytrainer.storage.bucket import S3Bucket
from raytrainer.storage.remote import RemoteFolder
from tests.support import wait_for


@pytest.fixture
def two(s3, monkeypatch):
    """One folder, as two machines see it."""
    monkeypatch.setattr(lease, "LIFE_S", 2.0)  # a store's timestamps are whole seconds
    folder = Folder.at(s3)
    return folder, RemoteFolder(S3Bucket(folder.bucket.name), folder.key)


@pytest.mark.slow
def test_a_living_holder_keeps_others_out_for_longer_than_a_lease_lasts(two):
    first, second = two
    with first.lock(".lock", wait_s=0):
        with pytest.raises(TimeoutError), second.lock(".lock", wait_s=lease.LIFE_S + 1):
            pass
        first.write("file", b"still mine")
    assert not second.is_locked(".lock")
    with second.lock(".lock", wait_s=0):
        assert first.is_locked(".lock")


@pytest.mark.slow
def test_a_holder_that_was_cut_off_is_replaced_and_writes_no_more(two, monkeypatch):
    old, new = two
    connected, put = threading.Event(), old.bucket.put
    with old.lock(".lock", wait_s=0):
        old.write("file", b"old")
        monkeypatch.setattr(old.bucket, "put", lambda *arguments: connected.wait() and put(*arguments))
        with new.lock(".lock", wait_s=30):
            new.write("file", b"new")
        connected.set()
        for change in (
            lambda: old.write("file", b"stale"),
            lambda: old.remove("file"),
            lambda: old.append("a.log", "stale"),
        ):
            with pytest.raises(lease.LeaseLost, match="another process took over"):
                change()
    assert (new.read("file"), new.has("a.log")) == (b"new", False)


@pytest.mark.slow
def test_a_lease_that_lapsed_in_an_outage_is_kept_if_nobody_took_it(two, s3_relay):
    folder, _ = two
    with folder.lock(".lock", wait_s=0):
        s3_relay.is_cut, began = True, time.monotonic()
        wait_for(lambda: time.monotonic() > began + lease.LIFE_S)
        s3_relay.is_cut = False
        folder.write("file", b"mine")
    assert folder.read("file") == b"mine"
