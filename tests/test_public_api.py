"""What users script against. To add to it is a decision; to change it breaks their scripts."""

import ast
import dataclasses
import inspect
import re
import typing
from importlib import import_module

import pytest

import raytrainer
from tests.conftest import ROOT

FUNCTIONS = {
    "load_config": "source values",
    "prepare": "inputs out * tokenizer val_fraction vocab_size column encoding coarse fine frame_ratio"
    " workers",
    "train": "config * fresh allow_change callbacks trackers",
    "resume": "run values * allow_change reset callbacks trackers",
    "status": "run",
    "doctor": "config * on_check",
    "tune": "config * fresh",
    "report": "runs * out",
    "evaluate": "model data * windows device precision",
    "load": "model device quantize context",
    "export": "model out format * dtype quantize push private values",
    "serve": "model * ray_logs",
    "round_trip": "file codec device",
    "register_task": "name task",
    "main": "argv * callbacks trackers",
}
CLASSES = {
    "Callback": "on_start on_step on_eval on_log on_end state_dict load_state_dict",
    "Tracker": "name start log_metrics log_sample log_event finish state_dict load_state_dict",
    "Trainer": "step model is_main log event stop",
    "Config": "with_values flat nested to_yaml",
    "Model": "generate stream generate_many generate_sound",
    "RunStatus": "dir state reason step steps saved_step train_loss best_loss best_step tokens"
    " train_s total_s kwh kwh_estimated restarts rollbacks waiting_for",
    "SweepResult": "dir stopped_by keys trials best best_config importance schedule warnings",
    "Task": "windows batch build_model measure metrics complete sample_prompts render",
    "UserError": "exit_status",
    "RunFailed": "exit_status",
}


def test_the_names_are_the_same_here_in_the_docs_and_for_a_type_checker():
    assert sorted(raytrainer.__all__) == sorted(FUNCTIONS | CLASSES)
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in raytrainer.__all__ if f"`{name}`" not in page] == []
    declared = {
        alias.asname: getattr(import_module(node.module), alias.name)
        for node in ast.walk(ast.parse(inspect.getsource(raytrainer)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("raytrainer")
        for alias in node.names
        if alias.asname
    }
    assert declared == {name: getattr(raytrainer, name) for name in raytrainer.__all__}


def test_the_manual_lists_all_of_extend_and_the_example_needs_nothing_else():
    page = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in import_module("raytrainer.extend").__all__ if f"`{name}`" not in page] == []
    example = (ROOT / "experiments" / "own_task.py").read_text()
    assert re.findall(r"^(?:from|import) (raytrainer\S*)", example, re.M) == ["raytrainer.extend"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_parameters_and_has_types_and_a_docstring(name):
    function = getattr(raytrainer, name)
    by_place, _, by_name = (part.split() for part in FUNCTIONS[name].partition("*"))
    parameters = list(inspect.signature(function).parameters)
    assert parameters[: len(by_place)] == by_place and set(by_name) <= set(parameters)
    assert typing.get_type_hints(function).keys() == {*parameters, "return"} and function.__doc__


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_keeps_its_members(name):
    kind = getattr(raytrainer, name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set(CLASSES[name].split()) <= {*dir(kind), *fields}
