"""`type: desktop`: a notice on the screen of the user who runs the watchdog."""

import html
import os
import shutil
import subprocess
import sys

from spend_watchdog.config.settings import AlertSettings, Config
from spend_watchdog.config.traits import Machine, Suggestion
from spend_watchdog.core.alerts import Alert
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.ports import Channel
from spend_watchdog.core.text import safe
from spend_watchdog.host import children

_DEADLINE = 10
_PROGRAM = "osascript" if sys.platform == "darwin" else "notify-send"
# The text comes as arguments, so that none of it is read as AppleScript.
_APPLESCRIPT = "on run argv\ndisplay notification (item 2 of argv) with title (item 1 of argv)\nend run"


class DesktopSettings(AlertSettings):
    @classmethod
    def detect(cls, machine: Machine) -> Suggestion:
        has_screen = _PROGRAM == "osascript" or machine.first_set("DISPLAY", "WAYLAND_DISPLAY")
        # Root's config is for the system service, which is outside everyone's desktop session.
        if has_screen and shutil.which(_PROGRAM) and os.geteuid() != 0:
            return Suggestion("desktop", {}, "A notice on your screen.", "a desktop, for notices")
        return Suggestion("desktop", {}, f"A notice on your screen. It takes {_PROGRAM}.", commented_out=True)

    def build(self, config: Config) -> Channel:
        return Desktop()


class Desktop(Channel):
    def send(self, alert: Alert, recipient: str) -> None:
        resume = [f"To resume: {command}" for command in alert.commands]
        title, body = alert.origin, "\n".join([*alert.headlines, *(alert.brief or alert.details), *resume])
        if _PROGRAM == "osascript":
            line = [_PROGRAM, "-e", _APPLESCRIPT, "--", title, body]
        else:
            # A critical notice stays until it is closed. In a body, the desktop reads markup and notify-send escapes.
            urgency = "critical" if alert.level == "critical" else "normal"
            body = html.escape(body, quote=False).replace("\\", "\\\\")
            line = [_PROGRAM, "--app-name=spend-watchdog", f"--urgency={urgency}", "--", title, body]
        # In the locale that a bare service has, notify-send refuses text that is not ASCII.
        env = os.environ | {"LC_ALL": "C.UTF-8"}
        with children.running(_PROGRAM, line, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            _, errors = child.communicate(timeout=_DEADLINE)
        if child.returncode:
            raise Failure(f"{_PROGRAM} reached no desktop: {safe(errors.decode(errors='replace').strip(), 200)}")
