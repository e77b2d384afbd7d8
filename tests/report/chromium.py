"""A client of the Chrome DevTools Protocol over pipes, which gives tests a real keyboard and viewport."""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
PHONE_WIDTH = 360
KEY_CODES = {"Tab": 9, "Enter": 13, "End": 35, "Home": 36, "ArrowLeft": 37, "ArrowRight": 39}


class Browser:
    """One tab. `errors` collects uncaught exceptions and violations of the content security policy."""

    def __init__(self, process):
        self._process, self._ids, self._buffer = process, itertools.count(1), b""
        self._session, self._event_names, self.errors = {}, [], []
        target = self.send_command("Target.createTarget", url="about:blank")
        self._session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._read_message()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def open_page(self, path, width=PHONE_WIDTH):
        metrics = {"width": width, "height": 740, "deviceScaleFactor": 1, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **metrics)
        self._event_names.clear()
        self.send_command("Page.navigate", url=path.as_uri())
        while "Page.loadEventFired" not in self._event_names:
            self._read_message()

    def evaluate_script(self, expression):
        response = self.send_command(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def press_keys(self, *keys):
        """Press each of `keys`, which is a character or a name in `KEY_CODES`."""
        for key in keys:
            text = "\r" if key == "Enter" else "" if key in KEY_CODES else key
            event = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
            self.send_command("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.send_command("Input.dispatchKeyEvent", type="keyUp", **event)

    def _read_message(self):
        while b"\0" not in self._buffer:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has exited"
            self._buffer += chunk
        text, _, self._buffer = self._buffer.partition(b"\0")
        message = json.loads(text)
        self._event_names.append(message.get("method"))
        if message.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded"):
            self.errors.append(message["params"])
        return message


@contextmanager
def launch_browser(profile_directory):
    if CHROMIUM is None or os.name != "posix":
        pytest.skip("Chromium is not on PATH, or there is no POSIX shell")
    # Chromium reads commands from descriptor 3, and answers on descriptor 4.
    redirection = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    arguments = [CHROMIUM, *FLAGS, "--remote-debugging-pipe", f"--user-data-dir={profile_directory}"]
    with subprocess.Popen(
        [*redirection, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
