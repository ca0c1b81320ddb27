import re
import runpy

import pytest

from raytrainer.config.schema import key_types
from raytrainer.storage import Format, formats
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_current_and_has_every_key():
    written = (ROOT / "docs" / "keys.md").read_text("utf-8")
    assert written == runpy.run_path(str(ROOT / "docs" / "keys.py"))["page"](), "run make docs"
    assert [key for key in key_types() if f"| `{key}` |" not in written] == [], "give it a docstring"


def test_every_stored_format_is_listed_with_its_version():
    listed = re.findall(
        r"^\| `(raytrainer-\S+)` \| (\d+) \| `(\S+)` \|", (ROOT / "docs/formats.md").read_text(), re.M
    )
    known = [kind for kind in vars(formats).values() if isinstance(kind, Format)]
    assert set(listed) == {(kind.name, str(kind.version), kind.file) for kind in known}


def test_the_manuals_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text("utf-8")
    assert [page.name for page in PAGES if page.name != "README.md" and f"({page.name})" not in index] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_dead_link_and_no_flag_of_an_unknown_key(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    assert set(re.findall(r"--([a-z]+\.[a-z_0-9]+)", text)) <= key_types().keys()
