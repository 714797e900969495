import os

import pytest

from spend_watchdog.host import cgroups
from tests.support.host import eventually


@pytest.fixture
def cgroup(host):
    try:
        group = cgroups.folder(f"spend-watchdog-test-{host.token}")
        group.mkdir()
    except Exception as error:
        pytest.skip(f"needs a writable version 2 cgroup: {error}")
    yield group
    host.close()
    eventually(lambda: "populated 0" in (group / "cgroup.events").read_text())
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)
