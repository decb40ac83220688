"""Headless browsers for the tests and the studies: those on the PATH, with no network."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path


def _find(*names):
    return next(filter(None, map(shutil.which, names)), None)


CHROMIUM = _find("chromium", "chromium-browser", "google-chrome")
FIREFOX = _find("firefox-esr", "firefox")
PATIENCE = 120  # seconds, for a loaded machine

QUIET_CHROMIUM = [
    *(f"--disable-{part}" for part in ("gpu", "quic", "component-update", "sync")),
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-proxy-server",
]
QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}


@contextmanager
def open_browser():
    """Chromium, driven by Playwright."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=QUIET_CHROMIUM)
        yield browser
        browser.close()


def wait_until(condition):
    """Its first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} stayed false for {PATIENCE} s.")
        time.sleep(0.02)
    return value


class Firefox:
    """A tab, driven by Firefox's own protocol, Marionette. Playwright needs its own build."""

    def __init__(self, stream):
        self.stream = stream
        self._receive()  # a greeting
        self.call("WebDriver:NewSession")
        self.call("WebDriver:SetTimeouts", script=1000 * PATIENCE)

    def call(self, command, **parameters):
        message = json.dumps([0, 0, command, parameters]).encode()
        self.stream.write(b"%d:%b" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self._receive()
        if error:
            raise RuntimeError(f"{command}: {error['message']}")
        return result.get("value")

    def _receive(self):
        length = b""
        while (byte := self.stream.read(1)).isdigit():
            length += byte
        return json.loads(self.stream.read(int(length)))

    def goto(self, address):
        self.call("WebDriver:Navigate", url=address)

    def evaluate(self, expression):
        """A promise is awaited."""
        return self.call("WebDriver:ExecuteScript", script=f"return {expression}", args=[])

    def type(self, keys):
        """Characters, among which WebDriver's codes stand for the other keys."""
        strokes = [{"type": way, "value": key} for key in keys for way in ("keyDown", "keyUp")]
        keyboard = {"type": "key", "id": "keyboard", "actions": strokes}
        self.call("WebDriver:PerformActions", actions=[keyboard])

    def click(self, selector):
        """With the mouse, in the middle of the element."""
        found = self.call("WebDriver:FindElement", using="css selector", value=selector)
        self.call("WebDriver:ElementClick", id=next(iter(found.values())))


@contextmanager
def open_firefox(profile: Path):
    """`profile` is an empty folder, which also receives the downloads."""
    preferences = QUIET_FIREFOX | {
        "marionette.port": 0,  # any that is free
        "browser.download.folderList": 2,
        "browser.download.dir": str(profile),
        "browser.download.alwaysOpenPanel": False,
    }
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in preferences.items()]
    (profile / "user.js").write_text("\n".join(lines))
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            announced = profile / "MarionetteActivePort"
            port = int(wait_until(lambda: announced.exists() and announced.read_text()))
            with socket.create_connection(("127.0.0.1", port), 2 * PATIENCE) as connection:
                yield Firefox(connection.makefile("rwb"))
        finally:
            process.terminate()
