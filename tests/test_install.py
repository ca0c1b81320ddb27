"""The package as users install it. Its dependencies come from this environment, so no network is needed."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support import TINY, flags


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_it_trains_in_another_folder(origin, tmp_path, text_file):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "raytrainer", source / "raytrainer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source)
        (package,) = (source / "dist").iterdir()
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"],
        ):
            run("git", *words, cwd=source)
        package = f"git+{source.as_uri()}"
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
    ]
    run(*pip, "--target", site, package)
    assert (site / "raytrainer/generation/cpu_kernels.c").is_file()  # without it, decoding would only be slow

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import raytrainer; print(raytrainer.__file__)", **elsewhere).startswith(
        str(site)
    )
    said = run(
        site / "bin" / "raytrainer",
        "train",
        "shakespeare",
        *flags(TINY),
        "--data.path",
        text_file,
        **elsewhere,
    )
    assert "Finished 10 steps in runs/story-" in said
