"""After `resume --all`: undoes the stops that a lost `state_dir` no longer records, but the stopped things do."""

from contextlib import closing
from functools import partial

from spend_watchdog.config.settings import Config
from spend_watchdog.core.errors import Failure
from spend_watchdog.core.inbox import Reply
from spend_watchdog.core.runtime import attempt
from spend_watchdog.core.state import Hold
from spend_watchdog.core.text import listed
from spend_watchdog.store.store import Store


def restore(config: Config, reply: Reply) -> Reply:
    """`reply`, with what this adds to it. In dry-run such a stop is another watchdog's, and stays."""
    restored, failed, unknown = [], [], []
    for name, settings in () if config.dry_run else config.targets.items():
        target = settings.build(config)
        if isinstance(changes := attempt(target.stranded), Failure):
            unknown.append(f"Could not look for older stops of {name}: {changes}.")
            continue
        held = _held(config) if changes else ()  # Those are the engine's, which may still need them down.
        for resource, undo in (change for change in changes if change[0].id not in held):
            if failure := attempt(partial(target.undo, Hold(resource.id, resource.label, name, settings.type, undo))):
                failed.append(f"NOT restored: {resource.label}: {failure}.")
            else:
                restored.append(resource.label)
    done = [f"Restored, by the notes on them: {listed(restored, 20)}."] if restored else []
    return Reply([*reply.lines, *done, *failed, *unknown], 1 if failed else 0)


def _held(config: Config) -> set[str]:
    with closing(Store.open(config.state_dir, writable=False)) as store:
        return set(store.state.holds)
