"""The commands of the README and of the manual's pages, as lists of words."""

import re
import shlex

from tests.conftest import ROOT


def commands_in(text):
    blocks = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


_TEXTS = (section.partition("\n") for section in (ROOT / "README.md").read_text().split("\n## ")[1:])
SECTIONS = {title: commands for title, _, text in _TEXTS if (commands := commands_in(text))}
