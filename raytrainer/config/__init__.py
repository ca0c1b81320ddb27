"""Frozen dataclasses that describe a run, and the ways to fill them. Imports nothing heavy."""

from raytrainer.config.defaults import resolve_defaults
from raytrainer.config.loading import load_config, preset_names
from raytrainer.config.schema import Config

__all__ = ["Config", "load_config", "preset_names", "resolve_defaults"]
