"""`raytrainer doctor`. The GPU's driver is a stand-in here; everything else is real."""

import json
import shutil
import socket
import subprocess
from importlib import metadata

import pynvml
import pytest
import torch

import raytrainer
from raytrainer.config import Config
from raytrainer.config.train import RunConfig
from raytrainer.health import host
from raytrainer.health.access import check_access, check_visible
from raytrainer.health.check import guarded
from raytrainer.health.device import check_device
from raytrainer.health.host import check_host
from raytrainer.storage import Folder
from tests.support import COMMAND

SECRET = "k3y-that-must-stay-unseen"


def only(checks, name):
    (check,) = (check for check in checks if check.name == name)
    return check


def access(tmp_path, values):
    return list(check_access(Config().with_values(values), Folder.at(tmp_path / "runs" / "new")))


@pytest.mark.slow
def test_a_machine_is_checked_without_a_connection_and_nothing_is_left(
    tmp_path, monkeypatch, capsys, text_file
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_MODE")
    for name in ("WANDB_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    words = ["--run.workers", "0", "--wandb.enabled", "--hub.repo", "me/mine", "--data.path", str(text_file)]
    assert raytrainer.main(["doctor", *words]) == 0
    said = capsys.readouterr().out
    names = {line[11:26].strip() for line in said.splitlines() if line.startswith("  ok")}
    assert names >= {"versions", "keys", "storage", "data", "device", "ten steps"}
    assert "WANDB_API_KEY is set" in said and SECRET not in said
    assert said.splitlines()[-1].startswith("ready to train")
    assert not connections and not list(tmp_path.iterdir())


def test_a_failure_has_its_remedy_and_sets_the_status(tmp_path, capsys):
    words = ["--run.workers", "0", "--run.device", "cuda", "--data.path", str(tmp_path / "absent")]
    words += ["--init.model", str(tmp_path / "base"), "--eval.benchmarks", "arc_eazy"]
    assert raytrainer.main(["doctor", "--json", *words]) == 1
    checks = map(json.loads, capsys.readouterr().out.splitlines())
    failed = {check["name"]: check["remedy"] for check in checks if check["state"] == "failed"}
    assert failed["data"] == "name a file or a folder of data" and failed["device"].startswith("use ")
    assert failed["model"].startswith("name a run") and "arc_easy" in failed["benchmark"]


@pytest.mark.slow
def test_a_torch_that_does_not_load_is_a_finding(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    words = [*COMMAND, "doctor", "--run.workers", "0"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "libcudnn.so.9" in done.stdout and "not ready to train" in done.stdout


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    files = {"cpu.max": "50000 100000", "memory.max": "1000000000"}
    for name, text in (files | {"memory.stat": "anon 800000000\nfile 150000000\nshmem 100000000"}).items():
        (tmp_path / name).write_text(text + "\n")
    check = only(check_host(RunConfig()), "machine")
    assert (check.state, check.found) == ("warning", "1 core, 100 MB of 1.0 GB of memory free")


def test_a_cluster_is_checked_with_an_all_reduce(ray_cluster, tmp_path):
    checks = raytrainer.doctor({"run.dir": str(tmp_path / "run"), "run.workers": 1})
    assert [check for check in checks if check.state == "failed"] == []
    assert only(checks, "ten steps").state == "ok"
    assert only(checks, "all-reduce").found.startswith("gloo over 2 workers: 8 MB in")


@pytest.mark.slow
def test_steps_that_learn_nothing_fail(monkeypatch):
    monkeypatch.setattr("raytrainer.optim.schedule.Schedule.__call__", lambda self, step: 0.0)
    assert only(check_device(Config(), "cpu"), "ten steps").state == "failed"


@pytest.mark.parametrize(
    ("driver", "built", "state", "remedy"),
    [
        (13000, "13.0", "ok", ""),
        (12020, "12.8", "ok", ""),
        (12040, "13.0", "failed", "install driver 580 or newer, or a torch built for CUDA 12"),
        (13000, None, "failed", "install a CUDA build of torch"),
    ],
)
def test_the_driver_must_suit_torch(monkeypatch, driver, built, state, remedy):
    answers = {"Init": None, "SystemGetDriverVersion": "555.1", "SystemGetCudaDriverVersion": driver}
    for name, answer in (answers | {"DeviceGetCount": 8}).items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", built)
    check = only(check_host(RunConfig()), "driver")
    assert check.state == state and check.remedy.startswith(remedy) and "8 GPUs" in check.found


def test_a_gpu_without_a_driver_is_noticed(tmp_path, monkeypatch):
    def absent():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", absent)
    monkeypatch.setattr(host, "_PCI", tmp_path)
    assert only(check_host(RunConfig()), "driver").state == "ok"
    Folder.at(tmp_path).write("0000:01:00.0/vendor", b"0x10de\n")
    Folder.at(tmp_path).write("0000:01:00.0/class", b"0x030200\n")
    assert "--gpus all" in only(check_host(RunConfig()), "driver").remedy


def test_a_containers_small_shared_memory_and_an_old_package_are_named(monkeypatch):
    usage = shutil.disk_usage(".")._replace(total=2**26, free=2**26)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(metadata, "requires", lambda name: ["numpy>=99", "absent; extra == 'dev'", "torch"])
    monkeypatch.setattr(host.platform, "system", lambda: "Linux")
    checks = list(check_host(RunConfig()))
    assert "--shm-size" in only(checks, "shared memory").remedy
    assert only(checks, "packages").remedy == "pip install 'numpy>=99'"


def test_missing_keys_fail_and_a_login_counts(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert only(access(tmp_path, {"wandb.enabled": True}), "keys").state == "failed"
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai\n  login user\n  password {SECRET}\n")
    assert only(access(tmp_path, {"wandb.enabled": True}), "keys").found == "W&B: logged in"

    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", json.dumps({"private_key": SECRET * 99}))
    for store, found in {"s3": "AWS_SECRET_ACCESS_KEY is not set", "gs": "names no file"}.items():
        config = Config().with_values({"init.model": f"{store}://bucket/model"})
        check = next(check_access(config, Folder.at(tmp_path)))  # the later ones would ask the bucket
        assert check.state == "failed" and check.found.endswith(found)


def test_a_key_that_a_library_quotes_is_not_shown(monkeypatch):
    def refused():
        raise RuntimeError(f"the server said no\nto the key {SECRET}")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    (check,) = guarded("storage", refused, "mend it")
    assert check.found == "RuntimeError: the server said no to the key <AWS_SECRET_ACCESS_KEY>"


def test_a_folder_that_cannot_be_written_or_seen_fails(tmp_path):
    (tmp_path / "runs").write_text("a file is in the way")
    (failed,) = (check for check in access(tmp_path, {}) if check.state == "failed")
    assert failed.remedy == "choose another run.dir"
    seen, unseen = check_visible([(Folder.at(tmp_path), "runs"), (Folder.at(tmp_path), "probe")])
    assert (seen.state, unseen.state) == ("ok", "failed") and "all nodes mount" in unseen.remedy


@pytest.mark.slow
def test_a_bucket_is_written_to_and_left_empty(s3):
    checks = list(check_access(Config(), Folder.at(s3)))
    assert any(check.state == "ok" and check.found.startswith(f"run.dir {s3}: writes") for check in checks)
    assert not Folder.at(s3).bucket.list(Folder.at(s3).key)
