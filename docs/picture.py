"""Trains the quickstart, and saves the top of its report as report.png, the README's picture.

    python docs/picture.py

Needs the `dev` extra, and Chromium on PATH.
"""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import raytrainer

KEYS = {"run.workers": 0, "log.every": 1, "eval.every": 50, "sample.count": 0}
WIDTH = 1240

with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    run = raytrainer.train(KEYS | {"run.dir": f"{scratch}/quickstart"})
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 1200})
    page.goto(Path(raytrainer.report(run.dir, out=f"{scratch}/report.html")).as_uri())
    page.wait_for_selector("body[data-drawn]")
    last = page.locator('figure[aria-label="Loss"]').bounding_box()
    assert last
    top = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 10}
    page.screenshot(path=Path(__file__).with_name("report.png"), clip=top)
