import re

from tests.conftest import ROOT


def test_every_message_that_the_page_quotes_is_in_the_source():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "raytrainer").rglob("*.py"))
    source = re.sub(r'"\n\s*f?"', "", source)  # a message may go on in the next line
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    rows = "".join(re.findall(r"^\| message \|.*\n((?:\|.*\n)+)", page, re.M))
    messages = re.findall("`(.+?)`", " ".join(re.findall(r"^\| (.+?) \|", rows, re.M)))
    assert len(messages) > 30
    assert [part for message in messages for part in message.split("…") if part.strip() not in source] == []
