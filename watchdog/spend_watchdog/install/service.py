"""What `install` and `install --remove` do, as plans."""

import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

from spend_watchdog.config import locations
from spend_watchdog.config.locations import NAME, SYSTEM_CONFIG, SYSTEM_STATE
from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Refusal
from spend_watchdog.core.text import listed
from spend_watchdog.host.systemctl import Manager
from spend_watchdog.install import files, hazards, steps
from spend_watchdog.install.files import UNIT
from spend_watchdog.install.steps import Plan, Step
from spend_watchdog.store.store import Store
from spend_watchdog.targets.systemd import DROP_IN

SYSTEM_UNITS = Path("/etc/systemd/system")
_POLKIT_RULE = Path(f"/etc/polkit-1/rules.d/50-{NAME}.rules")
_LAUNCHER = Path("/usr/local/bin", NAME)
_ROOT, _SHARED = ("root", "root"), ("root", NAME)


def for_user(config: Config, secrets: Mapping[str, str]) -> Plan:
    assert config.path
    manager, plan = Manager(user=True), Plan()
    if secrets:
        plan.steps += _credentials(config.path.parent / "credentials", secrets, None)
    path, unit = _units(manager) / UNIT, files.user_unit(config.path, config.state_dir)
    _add_service(plan, manager, {path: unit, **_drop_ins(manager, config, config.state_dir)})
    if _is_ours(path) and (earlier := files.config_in(path.read_text(encoding="utf-8"))) != files.config_in(unit):
        plan.notes.append(f"it replaces your service for {earlier}. To keep those rules, put them in this config")
    if os.environ.get("AWS_ACCESS_KEY_ID") and any(need.aws for need in files.needs_of(config)):
        plan.notes.append("it does not get the AWS keys in this shell's variables. Put them in ~/.aws/credentials")
    plan.notes.append("an agent that runs as you can stop this service, read its secrets, edit its config and resume")
    user = pwd.getpwuid(os.geteuid()).pw_name
    if not os.path.exists(f"/var/lib/systemd/linger/{user}"):
        plan.notes.append(f"it ends when you log out, unless you run: loginctl enable-linger {user}")
    return plan


def for_system(config: Config, secrets: Mapping[str, str]) -> Plan:
    assert config.path
    manager = Manager(user=False)
    plan = Plan([], [*hazards.of_program(), *hazards.of_paths(config)], list(hazards.of_commands(config)))
    plan.notes += [note for need in files.needs_of(config) for note in need.notes]
    if not _user_exists():
        home = f"--home-dir={SYSTEM_STATE}"
        plan.steps.append(steps.run("useradd", "--system", "--user-group", home, "--shell=/usr/sbin/nologin", NAME))
    _add_config(plan, config.path)
    plan.steps += _credentials(files.CREDENTIALS, secrets, _ROOT)
    if any(need.aws for need in files.needs_of(config)):
        _add_aws_files(plan)
    state_dir = SYSTEM_STATE if config.state_dir == locations.usual_state_dir(config.path) else config.state_dir
    if state_dir != SYSTEM_STATE:
        plan.obstacles += hazards.of_state_dir(state_dir)
        plan.steps += [steps.make_folder(state_dir, 0o700), _hand_over(state_dir, NAME)]
    texts = {SYSTEM_UNITS / UNIT: files.system_unit(config, state_dir, secrets)}
    texts |= _drop_ins(manager, config, state_dir)
    if units := files.units_of(config):
        texts[_POLKIT_RULE] = files.polkit_rule(units)
        if not _POLKIT_RULE.parent.is_dir():
            plan.obstacles.append("stopping units takes polkit 0.106 or later. Install the package polkitd or polkit")
    if _is_ours(_LAUNCHER) or not os.path.lexists(_LAUNCHER):
        texts[_LAUNCHER] = files.launcher()
    _add_service(plan, manager, texts)
    return plan


def removal(manager: Manager) -> Plan:
    """The config, the credentials and the history are the owner's, and stay."""
    plan, unit = Plan(), _units(manager) / UNIT
    state_dir = files.state_dir_in(unit.read_text(encoding="utf-8")) if _is_ours(unit) else None
    if state_dir:
        plan.obstacles += _still_held(state_dir)
        plan.steps += [_stop_unless_held(manager, state_dir), steps.run(*manager.command, "disable", UNIT)]
    elif unit.exists():
        plan.obstacles.append(f"{unit} was not written by install, so it is left to you")
    if written := _written(manager):
        plan.steps += [*map(steps.remove, written), steps.run(*manager.command, "daemon-reload")]
    kept = [state_dir] if state_dir else []
    if not manager.user and _user_exists():
        # Hand the files to root: the next system user that is made gets the same id, and would own them.
        kept = list(dict.fromkeys(filter(os.path.exists, [SYSTEM_CONFIG.parent, SYSTEM_STATE, *kept])))
        plan.steps += [_hand_over(folder, "root") for folder in kept]
        plan.steps.append(steps.run("userdel", NAME))
    if kept:
        plan.notes.append(f"your config, credentials and history are kept. See {' and '.join(map(str, kept))}")
    return plan


def _add_config(plan: Plan, given: Path) -> None:
    plan.steps.append(steps.make_folder(SYSTEM_CONFIG.parent, 0o750, _SHARED))
    if os.path.exists(SYSTEM_CONFIG) and SYSTEM_CONFIG.read_bytes() != given.read_bytes():
        plan.obstacles.append(f"{SYSTEM_CONFIG} differs from {given}. Install without --config, or copy yours over it")
    elif os.path.exists(SYSTEM_CONFIG) and not SYSTEM_CONFIG.is_symlink():
        plan.steps.append(steps.restrict(SYSTEM_CONFIG, 0o640, _SHARED))
    else:  # A link may lead to a folder that the agent can write.
        plan.steps.append(steps.write(SYSTEM_CONFIG, given.read_bytes(), 0o640, _SHARED))
        plan.notes.append(f"the service reads a copy of {given.resolve()}. From now on, edit {SYSTEM_CONFIG}")


def _credentials(folder: Path, secrets: Mapping[str, str], owner: steps.Owner) -> Iterator[Step]:
    yield steps.make_folder(folder, 0o700, owner)
    for name, value in secrets.items():
        if os.path.islink(folder / name):
            continue  # Something else keeps that secret up to date.
        yield steps.write(folder / name, os.fsencode(f"{value}\n"), 0o600, owner)


def _add_aws_files(plan: Plan) -> None:
    folder = files.AWS_FILES["AWS_CONFIG_FILE"].parent
    present = list(filter(os.path.exists, files.AWS_FILES.values()))
    plan.steps += [steps.make_folder(folder, 0o750, _SHARED), *(steps.restrict(p, 0o640, _SHARED) for p in present)]
    if not present:
        plan.notes.append(f"for AWS it has only the host's own role. Profiles and keys go in {folder}, as in ~/.aws")


def _hand_over(folder: Path, user: str) -> Step:
    return steps.run("chown", "-R", "-h", f"{user}:{user}", str(folder))


def _add_service(plan: Plan, manager: Manager, texts: Mapping[Path, str]) -> None:
    foreign = (path for path in texts if os.path.lexists(path) and not _is_ours(path))
    plan.obstacles += [f"{path} was not written by install. Move it away first" for path in foreign]
    plan.steps += [steps.remove(path) for path in _written(manager) if path not in texts]
    plan.steps += [steps.write(path, text, 0o755 if path == _LAUNCHER else 0o644) for path, text in texts.items()]
    log = f"See: journalctl --user -u {NAME}" if manager.user else f"See: journalctl -u {NAME}"
    plan.steps += [
        steps.run(*manager.command, "daemon-reload"),
        steps.run(*manager.command, "enable", UNIT),
        # Rights and credentials are handed over at the start. Open incidents hold across it.
        steps.run(*manager.command, "restart", UNIT, advice=log),
    ]


def _drop_ins(manager: Manager, config: Config, state_dir: Path) -> dict[Path, str]:
    folders = (_units(manager) / f"{unit.replace('@*', '@')}.d" for unit in files.units_of(config))
    return {folder / DROP_IN: files.hold_drop_in(state_dir) for folder in folders}


def _stop_unless_held(manager: Manager, state_dir: Path) -> Step:
    stop = steps.run(*manager.command, "stop", UNIT)

    def do() -> None:
        stop.do()
        for held in _still_held(state_dir):  # A rule has tripped since the plan was made.
            manager.run("start", "--no-block", UNIT)
            raise Refusal(held)

    return stop._replace(do=do)


def _still_held(state_dir: Path) -> Iterator[str]:
    with closing(Store.open(state_dir, writable=False)) as store:
        rules = dict.fromkeys(incident.rule for incident in store.state.incidents if incident.holds_something)
        held = [*(f"rule {rule}" for rule in rules), *(hold.label for hold in store.state.holds.values())]
    if held:
        yield f"a stop is still held ({listed(held)}). Lift it first: `{NAME} status` shows the command"


def _units(manager: Manager) -> Path:
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")
    return own if manager.user else SYSTEM_UNITS


def _written(manager: Manager) -> list[Path]:
    """The unit comes last, so that a removal that is cut short can be run again."""
    system = [] if manager.user else [_POLKIT_RULE, _LAUNCHER]
    return list(filter(_is_ours, [*sorted(_units(manager).glob(f"*.d/{DROP_IN}")), *system, _units(manager) / UNIT]))


def _is_ours(path: Path) -> bool:
    with suppress(OSError):
        return files.MARK.encode() in path.read_bytes()[:200]
    return False


def _user_exists() -> bool:
    with suppress(KeyError):
        return bool(pwd.getpwnam(NAME))
    return False
