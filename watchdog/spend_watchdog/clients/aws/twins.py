"""Moved to `settings`."""

from spend_watchdog.clients.aws.settings import counted_twice as counted_twice
