"""Refusals, expired keys and Google's peculiarities, against a real S3 server and an emulator."""

import threading

import psutil
import pytest

from raytrainer import UserError, prepare
from raytrainer.storage import Folder, bucket
from tests.data.support import documents
from tests.storage.s3_server import KEY, SECOND_KEY, SECRET
from tests.support import made_up_text, wait_for


@pytest.fixture(autouse=True)
def new_clients(monkeypatch):
    monkeypatch.setattr(bucket, "_OPENED", {})


def refusing(times):
    left = iter(range(times))
    return lambda request: next(left, None) is not None and (403, "AccessDenied")


@pytest.mark.slow
def test_a_passing_refusal_is_outlasted(s3, s3_relay):
    folder = Folder.at(s3)
    folder.write("file", b"old")
    for request in (lambda: folder.read("file"), lambda: folder.write("file", b"new"), folder.names):
        folder.exists()
        s3_relay.refusal = refusing(1)
        request()
        assert not s3_relay.refusal(b"")
    assert folder.read("file") == b"new"


def test_a_lasting_refusal_is_named(s3, s3_relay, monkeypatch):
    monkeypatch.setattr(bucket, "DENIAL_PATIENCE_S", 0.2)
    Folder.at(s3).names()
    s3_relay.refusal = refusing(10**6)
    with pytest.raises(UserError, match="refused access"):
        Folder.at(s3).names()


def test_keys_that_may_only_read_are_refused_at_the_first_write(s3, s3_relay):
    Folder.at(s3).names()
    s3_relay.refusal = refusing(1)
    with pytest.raises(UserError, match="refused access"):
        Folder.at(s3).write("file", b"")


def test_expired_keys_in_the_environment_are_named_at_once(s3, s3_relay):
    folder = Folder.at(s3)
    folder.write("file", b"text")
    s3_relay.refusal = lambda request: (400, "ExpiredToken")
    for request in (lambda: folder.read("file"), lambda: folder.write("file", b""), folder.names):
        with pytest.raises(UserError, match=r"session keys .* have expired"):
            request()
    s3_relay.refusal = None
    assert folder.read("file") == b"text"


@pytest.mark.slow
def test_renewed_keys_in_a_profile_are_picked_up_by_an_open_file(s3, s3_relay, tmp_path, monkeypatch, caplog):
    def sign_in(key):
        (tmp_path / "keys").write_text(
            f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n"
        )

    def renew():
        wait_for(lambda: "session keys have expired" in caplog.text, seconds=20)
        sign_in(SECOND_KEY)

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setattr(bucket, "PATIENCE_S", 30)
    sign_in(KEY)
    Folder.at(s3).write("file", b"text")
    with Folder.at(s3).open("file") as file:
        s3_relay.refusal = lambda request: f"Credential={KEY}/".encode() in request and (400, "ExpiredToken")
        threading.Thread(target=renew).start()
        assert file.read() == b"text"
    assert "session keys have expired" in caplog.text


@pytest.mark.slow
def test_an_object_that_google_unpacks_is_read_whole(gs, gcs_emulator, tmp_path, monkeypatch):
    monkeypatch.setattr("raytrainer.data.readers.streams.BLOCK", 5000)
    monkeypatch.setattr("raytrainer.data.prepare.scan.SHARD_BYTES", 10_000)
    texts = [made_up_text(50_000, seed) for seed in range(2)]
    for number, text in enumerate(texts):
        gcs_emulator.upload_compressed(f"{gs}/{number}.txt", text.encode())
    folder = Folder.at(gs)
    assert folder.size("0.txt") < 10_000
    assert folder.read("0.txt") == folder.local_copy("0.txt").read_bytes() == texts[0].encode()
    assert documents(prepare(gs, tmp_path / "out", workers=0)) == sorted(texts)
    with pytest.raises(UserError, match="Content-Encoding: gzip"):
        folder.read_ranges("0.txt", [(0, 10)])


def test_an_object_that_unpacks_without_end_is_refused(gs, gcs_emulator, monkeypatch):
    monkeypatch.setattr("raytrainer.storage.remote._FREE_EXPANSION", 0)
    gcs_emulator.upload_compressed(f"{gs}/a.txt", b"a" * 10**6)
    with pytest.raises(UserError, match="more than 200 times"):
        Folder.at(gs).open("a.txt")


def test_ranged_reads_start_one_whole_download_and_follow_a_replaced_object(gs, gcs_emulator):
    folder = Folder.at(gs)
    for content in (b"0123456789", b"abcdefghij"):
        folder.write("file", content)
        gcs_emulator.requests()
        assert b"".join(folder.read_ranges("file", [(at, 1)])[0] for at in range(10)) == content
        assert sum("alt=media" in path and not part for path, part in gcs_emulator.requests()) <= 1


def test_files_that_stay_open_hold_no_connections(gs):
    folder, before = Folder.at(gs), psutil.Process().num_fds()
    for number in range(30):
        folder.write(str(number), bytes(100_000))
        folder.read_ranges(str(number), [(0, 1)])
    assert psutil.Process().num_fds() < before + 15


def test_a_failing_listing_is_not_a_missing_folder(gs, gcs_emulator):
    Folder.at(gs).write("file", b"")
    Folder.at(gs).names()
    for times in (1, 2):
        gcs_emulator.fail(r"/o\?", 403, times)
        assert Folder.at(gs).exists()
    bucket._OPENED.clear()
    gcs_emulator.fail(r"/o\?", 403, times=2)
    with pytest.raises(UserError, match=r"refused access \(PERMISSION_DENIED.{,120}\); check GOOGLE"):
        Folder.at(gs).exists()


def test_a_download_that_fails_to_start_is_repeated(gs, gcs_emulator):
    Folder.at(gs).write("file", b"text")
    Folder.at(gs).names()
    gcs_emulator.fail("alt=media", 403, times=2)
    assert Folder.at(gs).read_ranges("file", [(1, 2)]) == [b"ex"]


def test_a_missing_bucket_is_named(gs):
    with pytest.raises(UserError, match="bucket gs://absent does not exist"):
        Folder.at("gs://absent/run").exists()
