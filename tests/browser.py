"""A real Chromium with no window, driven through the pipes of its debugging protocol."""

import base64
import itertools
import json
import os
import shutil
import subprocess

QUIET = ("background-networking", "component-update", "sync", "quic", "gpu")


class Browser:
    def __init__(self, profile):
        (commands, self._commands), (answers, theirs) = os.pipe(), os.pipe()
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        flags += [f"--disable-{name}" for name in QUIET] + ["--no-sandbox"] * (os.geteuid() == 0)
        flags += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
        line = f'exec "$@" 3<&{commands} 4>&{theirs}'
        argv = ["bash", "-c", line, "bash", shutil.which("chromium"), *flags]
        self._process = subprocess.Popen(
            argv, pass_fds=(commands, theirs), stderr=subprocess.DEVNULL
        )
        os.close(commands), os.close(theirs)
        self._answers, self._unread, self._ids = answers, b"", itertools.count(1)
        self._page, self.events = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._page = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in "Page", "Network", "Log":
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        command = {"id": next(self._ids), "method": method, "params": params, **self._page}
        os.write(self._commands, json.dumps(command).encode() + b"\0")
        while (message := self._read()).get("id") != command["id"]:
            self.events.append(message)
        return message["result"]

    def open(self, path, width=1200, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        preference = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[preference])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.heard("Page.loadEventFired"):
            self.events.append(self._read())

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def value(self, script):
        return self.call("Runtime.evaluate", expression=script, returnByValue=True)["result"][
            "value"
        ]

    def count(self, selector):
        return self.value(f"document.querySelectorAll({selector!r}).length")

    def screenshot(self, path, height=None):
        whole = self.call("Page.getLayoutMetrics")["cssContentSize"]
        clip = whole | {"height": height or whole["height"], "scale": 1}
        picture = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(picture["data"]))

    def close(self):
        os.close(self._commands)  # at which it exits
        self._process.wait(60)
        os.close(self._answers)

    def _read(self):
        while b"\0" not in self._unread:
            data = os.read(self._answers, 1 << 20)
            assert data, "the browser has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
