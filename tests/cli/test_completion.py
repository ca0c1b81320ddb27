import os
import subprocess
import sys

import pytest

from raytrainer.cli.entry import COMMANDS

LIGHT = "import sys, raytrainer; sys.modules.update(torch=None, ray=None, numpy=None, pydantic=None)"
PRESS_TAB = """
eval "$(raytrainer completion bash)"
compopt() { :; }  # it works only inside a terminal's own completion
for COMP_LINE; do
  COMP_POINT=${#COMP_LINE}
  $(complete -p raytrainer | sed 's/.*-F //;s/ .*//') raytrainer
  echo "${COMPREPLY[@]}"
done
"""


@pytest.mark.slow
def test_bash_completes_commands_flags_values_presets_and_files_with_no_heavy_import(tmp_path):
    command = tmp_path / "raytrainer"
    command.write_text(f"#!{sys.executable}\n{LIGHT}\nsys.exit(raytrainer.main())\n")
    command.chmod(0o755)
    (tmp_path / "quick.yaml").touch()
    offers = {
        "raytrainer re": {"report", "resume"},
        "raytrainer train qui": {"quickstart", "quick.yaml"},
        "raytrainer train --optim.l": {"--optim.lr"},
        "raytrainer tune --run.workers 0 --clip.mode ": {"fixed", "adaptive", "off"},
        "raytrainer resume run --data.path qui": {"quick.yaml"},
        "raytrainer serve model --device c": {"cpu", "cuda"},
    }
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", PRESS_TAB, "bash", *offers],
        cwd=tmp_path,
        env=os.environ | path,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    assert [set(line.split()) for line in done.stdout.splitlines()] == list(offers.values())


def test_help_needs_no_heavy_import():
    script = f"""{LIGHT}
import contextlib
for name in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        raytrainer.main([name, "--help"])
"""
    done = subprocess.run([sys.executable, "-c", script, *COMMANDS], capture_output=True, text=True)
    assert done.stderr == "" and done.stdout.count("usage: raytrainer ") == len(COMMANDS)
