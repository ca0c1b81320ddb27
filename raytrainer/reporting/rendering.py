"""Fills a template of page/, with all that the page needs inside it."""

import base64
import dataclasses
import hashlib
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

SIGNATURE = '<meta name="generator" content="raytrainer'


def render(template: str, **values: Any) -> bytes:
    """Every value is escaped, and the browser is told to run no script but the page's own two."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"default": dataclasses.asdict, "separators": (",", ":")}
    scripts = [get_plotlyjs(), (files(__package__) / "page" / "report.js").read_text("utf-8")]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    page = environment.get_template(template).render(
        scripts=[Markup(script) for script in scripts],
        digests=digests,
        version=version("raytrainer"),
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        **values,
    )
    return page.encode(errors="replace")  # a file's name need not be Unicode
