"""The target of `exec`: every process that its command started, and no other."""

import os

import psutil

from spend_watchdog.config.settings import Config
from spend_watchdog.core.ports import Found, Target
from spend_watchdog.host import children, processes
from spend_watchdog.host.processes import ProcessInfo, Table
from spend_watchdog.host.tree import Tree
from spend_watchdog.targets.process import ProcessSettings, ProcessTarget


class DescendantsSettings(ProcessSettings):
    def build(self, config: Config) -> Target:
        return Descendants(self, config)


class Descendants(ProcessTarget):
    """Build it before the command starts. Orphans come back to this process, since it is a subreaper."""

    def __init__(self, settings: ProcessSettings, config: Config) -> None:
        super().__init__(settings, config)
        # A shell that has replaced itself with the watchdog leaves it its background jobs.
        inherited = (processes.look_up(child.pid) for child in psutil.Process().children(recursive=True))
        self._inherited = {proc.key for proc in inherited if proc}

    def _tree(self, remarks: Found, pursued: frozenset[str] = frozenset()) -> Tree:
        """No daemon is spared: `exec` has no state_dir, so any pid file was written by the agent."""
        return Tree(self._children)

    def _children(self, table: Table) -> list[ProcessInfo]:
        own = (proc for proc in table.values() if proc.parent == os.getpid())
        return [proc for proc in own if proc.key not in self._inherited and proc.pid not in children.helpers]
