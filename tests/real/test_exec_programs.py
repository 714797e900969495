"""Programs under `exec` that are too slow for `make test`. They need no sandbox, and talk only to loopback."""

import json
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.exec import servers
from tests.exec.conftest import plain_environment, provider, run, site
from tests.exec.test_exec import FAST_LOOP

__all__ = ["plain_environment", "provider", "run", "site"]

pytestmark = pytest.mark.usefixtures("plain_environment")


@pytest.mark.parametrize("shape", ["threads", "processes", "subprocesses", "threads --short"])
def test_each_shape_of_the_fast_loop_is_billed_at_most_its_limit(run, host, provider, shape):
    assert run("--spend 50", [*FAST_LOOP, *shape.split()]) == 3
    assert 45 <= provider.billed <= 50
    assert "spend tripped: $" in run.err
    assert "spend-watchdog: spent $4" in run.err
    assert host.alive("") == []


def test_a_langgraph_agent_in_a_loop_is_stopped(run, provider):
    provider.tool = lambda body: {"part": "all"}
    agent = """
        from langchain_openai import ChatOpenAI
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        def verify(part: str) -> str:
            "Check the work."
            return "Not sure. Verify it again."

        model = ChatOpenAI(model="gpt-4-turbo").bind_tools([verify])
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", ToolNode([verify]))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        graph.compile().invoke({"messages": [("user", "Go.")]}, {"recursion_limit": 1000})
    """
    assert run("--spend 50 --repeats 5", run.script(agent)) == 3, run.err
    assert provider.calls == 6
    assert "repeats tripped: 5 of 5" in run.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_no_child_of_a_leaking_worker_survives(run, host):
    agent = """
        leak = '''
            for i in $(seq 255); do sleep 300 & done
            for i in $(seq 20); do (trap '' TERM; exec sleep 300) & done
            for i in $(seq 5); do (setsid sleep 300 &); done
            echo
            while :; do sleep 300 & sleep 0.1; done
        '''
        subprocess.Popen(["sh", "-c", leak], stdout=subprocess.PIPE).stdout.readline()
        ask()
        time.sleep(300)
    """
    assert run("--calls 1 --grace 0.2s", run.script(agent)) == 3
    assert int(run.err.partition("killed ")[2].split()[0]) > 280
    assert host.alive("") == []


def publish_git(site, url):
    for line in ("init -q --bare repo.git", "-C repo.git update-server-info"):
        subprocess.run(["git", *line.split()], cwd=site.files, check=True)
    return ".gitconfig", f"[http]\nsslCAInfo = {site.authority}", f"git ls-remote {url}/repo.git && echo 1.2.3"


def publish_curl(site, url):
    (site.files / "version").write_text("1.2.3")
    return ".curlrc", f"cacert = {site.authority}", f"curl -fsS {url}/version"


def publish_pip(site, url):
    (site.files / "toy").mkdir()
    with zipfile.ZipFile(site.files / "toy/toy-1.2.3-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy-1.2.3.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy\nVersion: 1.2.3\n")
        wheel.writestr("toy-1.2.3.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    settings = f"[global]\ncert = {site.authority}\nindex-url = {url}\nextra-index-url =\nretries = 0"
    return ".config/pip/pip.conf", settings, f"{sys.executable} -m pip --disable-pip-version-check download toy"


def publish_npm(site, url):
    release = {"name": "toy", "version": "1.2.3"}
    listing = {"name": "toy", "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": release}}
    (site.files / "npm").mkdir()
    (site.files / "npm/toy").write_text(json.dumps(listing))
    settings = f"cafile={site.authority}\nregistry={url}/npm\nupdate-notifier=false\nfetch-retries=0"
    return ".npmrc", settings, "npm view toy version"


TOOLS = {
    "git": (publish_git, "GIT_SSL_CAINFO"),
    "curl": (publish_curl, "CURL_CA_BUNDLE"),
    "pip": (publish_pip, "REQUESTS_CA_BUNDLE"),
    "npm": (publish_npm, "NODE_EXTRA_CA_CERTS"),
}


@pytest.mark.skipif(not all(map(shutil.which, ("git", "curl", "npm"))), reason="needs git, curl and npm")
@pytest.mark.parametrize("named_in", ["config files", "variables"])
def test_git_curl_pip_and_npm_work_through_the_tunnel(run, site, named_in):
    home, script = Path.home(), "set -e"
    for name, (publish, variable) in TOOLS.items():
        file, settings, command = publish(site, "https://files.test")
        if named_in == "variables":
            settings = "\n".join(line for line in settings.splitlines() if str(site.authority) not in line)
            run.env[variable] = str(site.authority)
        (home / file).parent.mkdir(parents=True, exist_ok=True)
        (home / file).write_text(settings + "\n")
        script += f"; ({command}) > {name}.out"
    with closing(servers.company_proxy(site)) as proxy:
        run.env["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.port}"
        assert run("--spend 5", ["sh", "-c", script], cwd=home) == 0, run.err
    assert [name for name in TOOLS if "1.2.3" in (home / f"{name}.out").read_text()] == list(TOOLS)
    assert {host for host, _ in proxy.seen} == {"files.test:443"}
