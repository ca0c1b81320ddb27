"""An argument parser whose errors are one line, and that offers config keys as flags."""

import argparse
import inspect
import json
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from raytrainer.config import preset_names
from raytrainer.config.schema import key_types, require_key, section_help, section_types
from raytrainer.config.values import named_values
from raytrainer.errors import UserError, did_you_mean

MODEL_HELP = (
    "a run or sweep (its best checkpoint), a checkpoint, an export, a Hugging Face model, a peft adapter "
    "or a .pt file"
)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, and that can offer the config's keys as flags."""

    def add_config(self) -> None:
        text = f"by default quickstart: {', '.join(preset_names())}"
        action = self.add_argument("config", nargs="?", metavar="PRESET | FILE.yaml", help=text)
        action.completer = _presets_and_files  # type: ignore[attr-defined]

    def add_device(self) -> None:
        text = "where to compute; by default CUDA, else MPS, else the CPU"
        self.add_argument(
            "--device", default="auto", choices=named_values(key_types()["run.device"]), help=text
        )

    def add_keys(self, sections: Iterable[str] | None = None) -> None:
        """Offer `--section.key VALUE` for the keys of some sections, or of all."""
        for name in sections or section_types():
            group = self.add_argument_group(name, inspect.getdoc(section_types()[name]))
            for key, takes, default, text in section_help(name):
                shown = "" if default is None else f" Default: {json.dumps(default)}."
                action = group.add_argument(
                    f"--{key}",
                    metavar="VALUE",
                    default=argparse.SUPPRESS,
                    help=f"{text} Takes {takes}.{shown}".replace("%", "%%"),
                    **({"nargs": "?", "const": "true"} if takes.startswith("true or false") else {}),  # type: ignore[arg-type]
                )
                offer(action, key_types()[key])

    def parse(self, words: Sequence[str]) -> argparse.Namespace:
        """The config keys that were given are gathered in the result's `keys`."""
        self.allow_abbrev = False
        if not self.usage and any("." in action.dest for action in self._actions):
            self.usage = self._short_usage()
        args, unknown = self.parse_known_args(words)
        for word in unknown:
            if not word.startswith("-"):
                self.error(f"unexpected argument {word}")
            flag = word.split("=")[0]
            if "." in flag:
                require_key(flag.lstrip("-"))
            hint = did_you_mean(flag, self._option_string_actions) or f"; see {self.prog} --help"
            raise UserError(f"{self.prog} has no option {flag}{hint}")
        args.keys = {key: value for key, value in vars(args).items() if "." in key}
        return args

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def _short_usage(self) -> str:
        formatter = self._get_formatter()
        formatter.add_usage(
            None, [action for action in self._actions if "." not in action.dest], [], prefix=""
        )
        return formatter.format_help().strip() + " [--SECTION.KEY VALUE ...]"


def offer(action: argparse.Action, kind: Any) -> None:
    """Make Tab offer the values of a type that has only a few. Any other completes as a file."""
    if values := named_values(kind):
        action.completer = lambda **_: values  # type: ignore[attr-defined]


def _presets_and_files(prefix: str, **_: Any) -> list[str]:
    from argcomplete.completers import FilesCompleter

    return [*preset_names(), *FilesCompleter(("yaml", "yml"))(prefix)]
