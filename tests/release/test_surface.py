"""The release's names, signatures, flags and keys still hold. Any of them may gain more."""

import dataclasses
import inspect
import json
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

import raytrainer
from tests.release import support, surface

SURFACE = json.loads((support.HERE / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")

pytestmark = pytest.mark.filterwarnings("ignore:Using extra keyword arguments on `Field`")  # in Ray Serve


@pytest.mark.slow
def test_every_offered_name_imports_from_its_old_path_in_a_new_process():
    lines = []
    # Ray Serve is slow to load, so `build_app` is left to the other tests.
    for module, name in (path.split(":") for path in SURFACE["names"] if "cluster" not in path):
        lines += [f"from {module} import {name}", f"import {module}", f"assert {module}.{name} is {name}"]
    subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], cwd=Path(raytrainer.__file__).parents[1], check=True
    )


def test_the_top_level_names_are_in_all():
    names = {path.partition(":")[2] for path in SURFACE["names"] if path.startswith("raytrainer:")}
    assert names <= set(raytrainer.__all__)


@pytest.mark.parametrize("path", SURFACE["signatures"])
def test_a_function_takes_every_call_that_it_took(path):
    recorded, found = SURFACE["signatures"][path], surface.parameters(resolve_name(path))
    places = [(name, kind) for name, kind, *_ in recorded if kind in POSITIONAL]
    assert [(name, kind) for name, kind, *_ in found[: len(places)]] == places
    defaults = {name: default for name, kind, *default in found if not kind.startswith("VAR_")}
    for name, kind, *default in recorded:
        if not kind.startswith("VAR_"):  # other tests pin the keywords that **options took
            assert name in defaults and default in ([], defaults.pop(name)), name
    assert [name for name, default in defaults.items() if not default] == [], (
        "a new parameter needs a default"
    )


@pytest.mark.parametrize("path", SURFACE["abstract_methods"])
def test_a_base_class_demands_no_new_method(path):
    assert set(getattr(resolve_name(path), "__abstractmethods__", ())) <= set(
        SURFACE["abstract_methods"][path]
    )


@pytest.mark.parametrize("name", SURFACE["fields"])
def test_a_result_keeps_its_fields_in_their_order(name):
    recorded = SURFACE["fields"][name]
    assert [field.name for field in dataclasses.fields(getattr(raytrainer, name))][
        : len(recorded)
    ] == recorded


def test_the_errors_keep_their_exit_statuses():
    assert (raytrainer.UserError.exit_status, raytrainer.RunFailed.exit_status) == (2, 1)
    assert raytrainer.main(["train", "--train.steps", "0"]) == 2


def test_serve_takes_the_flags_as_keywords():
    inspect.signature(raytrainer.serve).bind("model", ray_logs=False, **SURFACE["serve_keywords"])
    for name, parameter in inspect.signature(raytrainer.serve).parameters.items():
        assert parameter.default in (None, SURFACE["serve_keywords"].get(name, parameter.default)), name


@pytest.mark.parametrize("keyword", SURFACE["serve_keywords"])
def test_serve_checks_the_value_of_each_keyword(keyword, tmp_path):
    with (
        pytest.raises(raytrainer.UserError, match=rf"^{keyword}\b"),
        raytrainer.serve(tmp_path / "absent", **{keyword: [-1]}),
    ):
        pass


def test_a_serve_config_file_still_needs_a_key_or_no_auth(monkeypatch):
    monkeypatch.delenv("RAYTRAINER_API_KEY", raising=False)
    with pytest.raises(raytrainer.UserError, match="RAYTRAINER_API_KEY"):
        resolve_name("raytrainer.cluster.serving:build_app")({"model": "absent", "max_replicas": 4})


def assert_takes_as_much(found, recorded, name):
    assert found["nargs"] == recorded["nargs"] and found["required"] <= recorded["required"], name
    assert not found["choices"] or set(recorded["choices"] or ["anything"]) <= set(found["choices"]), name


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_arguments_and_flags(command):
    recorded, found = SURFACE["commands"][command], surface.arguments(command)
    keys = [f"--{key}" for key in SURFACE["keys"] if recorded["takes_every_key"]]
    assert [flag for flag in [*recorded["flags"], *keys] if flag not in found["flags"]] == []
    for flag, how in recorded["flags"].items():
        assert_takes_as_much(found["flags"].pop(flag), how, flag)
    for place, how in enumerate(recorded["positional"]):
        assert_takes_as_much(found["positional"].pop(0), how, f"argument {place + 1}")
    assert not any(how["required"] for how in [*found["positional"], *found["flags"].values()])


def test_python_m_raytrainer_is_the_command():
    line = [sys.executable, "-m", "raytrainer", "--version"]
    assert subprocess.check_output(line, cwd=Path(raytrainer.__file__).parents[1])[:1].isdigit()


def test_every_key_takes_the_default_that_it_had():
    defaults = {key: recorded["default"] for key, recorded in SURFACE["keys"].items()}
    config = raytrainer.Config().with_values(defaults)
    for key, default in defaults.items():
        section, name = key.split(".")
        values = [config.flat()[key], config.nested()[section][name], getattr(getattr(config, section), name)]
        assert json.loads(json.dumps(values)) == [default] * 3, key


def test_every_key_takes_the_words_that_it_took():
    start = raytrainer.Config().with_values({"init.model": "some/model"})
    for key, recorded in SURFACE["keys"].items():
        for word in recorded["words"]:
            assert str(start.with_values({key: word}).flat()[key]).lower() == word, key


@pytest.mark.parametrize("preset", SURFACE["presets"])
def test_a_preset_keeps_its_name_and_task(preset):
    assert raytrainer.load_config(preset).task.name == SURFACE["presets"][preset]
