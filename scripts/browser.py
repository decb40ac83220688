"""Headless Chromium for the tests and the studies: the one on the PATH, driven by Playwright, with
no network.
"""

import shutil
from contextlib import contextmanager

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=CHROMIUM, args=[f"--disable-{part}" for part in QUIET]
        )
        yield browser
        browser.close()
