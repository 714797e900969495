from contextlib import closing

from tests.support.agent_stores import Opencode
from tests.support.entries import SECRET, Entry


def entry(bench, writer=Opencode):
    home = bench.world.folder / "home"
    with closing(writer(home, lambda: bench.world.now)) as agent:
        for _ in range(24):
            agent.spend(content=SECRET)

    def hide():
        hidden = home.rename(home.with_name("hidden"))
        return lambda: hidden.rename(home)

    return Entry("path: home", hide)
