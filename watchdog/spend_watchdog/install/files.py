"""The text of what `install` writes: the unit, and the rights that one config needs."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from spend_watchdog.config.locations import NAME, SYSTEM_CONFIG, SYSTEM_STATE
from spend_watchdog.config.registry import KINDS, settings_class
from spend_watchdog.config.settings import Config
from spend_watchdog.config.traits import Needs
from spend_watchdog.install.shipped import shipped
from spend_watchdog.targets.systemd import LATCH

UNIT = f"{NAME}.service"
MARK = f"Written by `{NAME} install`"  # Only a file that has this is replaced or removed.
CREDENTIALS = SYSTEM_CONFIG.parent / "credentials"
AWS_FILES = {
    "AWS_CONFIG_FILE": SYSTEM_CONFIG.parent / "aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": SYSTEM_CONFIG.parent / "aws/credentials",
}

# -P keeps the working folder off the import path.
PROGRAM = (sys.executable, "-P", "-m", "spend_watchdog")
_SYSTEM_ONLY = "# From here on, for the system service only."
_STATE_KEY = "X-StateDir="  # systemd skips X- keys. With it, `--remove` needs no config.
# What a user's shell may set that changes what the config means. None is a secret.
_INHERITED = ("PATH", "PYTHONPATH", "TZ", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
_INHERITED_FOR_AWS = ("AWS_PROFILE", "AWS_REGION", "AWS_DEFAULT_REGION", *AWS_FILES)


def needs_of(config: Config) -> list[Needs]:
    return [part.needs(name) for _, name, part in config.parts()]


def system_unit(config: Config, state_dir: Path, credentials: Iterable[str]) -> str:
    needs = needs_of(config)
    lines = [f"LoadCredential={name}:{CREDENTIALS / name}" for name in credentials]
    if state_dir != SYSTEM_STATE:
        lines.append(f"ReadWritePaths={_quoted(state_dir)}")
    if any(need.aws for need in needs):
        lines += [f"Environment={name}={path}" for name, path in AWS_FILES.items()]
    lines += [f"SupplementaryGroups={group}" for group in sorted({group for need in needs for group in need.groups})]
    families = sorted({family for need in needs for family in need.address_families})
    lines += [f"RestrictAddressFamilies={family}" for family in families]  # Each adds to the unit's own list.
    for capability, why in dict(pair for need in needs for pair in need.capabilities.items()).items():
        lines += [f"# {why}", f"AmbientCapabilities={capability}", f"CapabilityBoundingSet={capability}"]
    return _unit(SYSTEM_CONFIG, state_dir, lines, user=False)


def user_unit(path: Path, state_dir: Path) -> str:
    types = (settings_class(section, kind) for section in KINDS for kind in KINDS[section])
    names = dict.fromkeys((*_INHERITED, *(name for each in types for name in each.environment), *_INHERITED_FOR_AWS))
    lines = [f"Environment={_quoted(f'{name}={os.environ[name]}')}" for name in names if os.environ.get(name)]
    lines += ["# The helper that holds a paused agent in its terminal must outlive a restart.", "KillMode=process"]
    return _unit(path, state_dir, lines, user=True)


def state_dir_in(unit: str) -> Path | None:
    found = re.search(f"^{_STATE_KEY}(.+)", unit, re.M)
    return Path(json.loads(found[1])) if found else None


def config_in(unit: str) -> str | None:
    """As it is written in the unit, with any quotes."""
    found = re.search("^ExecStart=.* --config (.+)", unit, re.M)
    return found[1] if found else None


def hold_drop_in(state_dir: Path) -> str:
    return (
        f"# {MARK}. While an incident holds this unit, it does not start.\n"
        f"[Unit]\nConditionPathExists=!{str(state_dir).replace('%', '%%')}/{LATCH}%n\n"
    )


def polkit_rule(units: Sequence[str]) -> str:
    """It may stop these units. It may not start or change any."""
    pattern = "|".join(re.escape(unit).replace(r"\*", ".+") for unit in units)
    return f"""\
// {MARK}.
polkit.addRule(function (action, subject) {{
    if (subject.user == "{NAME}" &&
        action.id == "org.freedesktop.systemd1.manage-units" &&
        ["stop", "kill"].indexOf(action.lookup("verb")) >= 0 &&
        /^({pattern})$/.test(action.lookup("unit"))) {{
        return polkit.Result.YES;
    }}
}});
"""


def launcher() -> str:
    return f'#!/bin/sh\n# {MARK}, so that sudo finds the command.\nexec {shlex.join(PROGRAM)} "$@"\n'


def units_of(config: Config) -> list[str]:
    return sorted({unit for need in needs_of(config) for unit in need.units})


def _unit(path: Path, state_dir: Path, own: Sequence[str], *, user: bool) -> str:
    body, _, install = shipped(f"systemd/{UNIT}").read_text(encoding="utf-8").partition("[Install]")
    body = body[body.index("[Unit]") : body.index(_SYSTEM_ONLY) if user else None]
    body = body.replace(f"--config {SYSTEM_CONFIG}", f"--config {_command_line([path])}")
    body = body.replace(f"/usr/bin/env {NAME}", _command_line(PROGRAM))
    edit = f"systemctl --user edit {NAME}" if user else f"systemctl edit {NAME}"
    lines = "\n".join(["# For this config.", *own, _STATE_KEY + json.dumps(str(state_dir))])
    install = install.replace("multi-user", "default") if user else install
    return f"# {MARK}. For changes that outlive the next install: {edit}\n\n{body}{lines}\n\n[Install]{install}"


def _command_line(words: Iterable[object]) -> str:
    return " ".join(_quoted(word).replace("$", "$$") for word in words)


def _quoted(value: object) -> str:
    text = str(value).replace("%", "%%")
    return text if re.fullmatch(r"[\w/.:=+-]+", text) else json.dumps(text, ensure_ascii=False)
