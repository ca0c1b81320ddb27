"""The commands of each section of the README, as lists of words."""

import re
import shlex

from tests.conftest import ROOT

_TEXTS = (section.partition("\n") for section in (ROOT / "README.md").read_text().split("\n## ")[1:])
SECTIONS = {
    title: [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    for title, _, text in _TEXTS
    if (blocks := re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
}
