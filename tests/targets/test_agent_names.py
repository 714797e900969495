"""Which processes count as a coding agent. The processes are descriptions, so no real agent can be selected."""

import pytest

from spend_watchdog.host.names import agent_of, has_unique_label, unique_label
from spend_watchdog.host.processes import ProcessInfo

PROCESS = ProcessInfo(pid=4242, start=10.5, parent=1, group=4242, session=4242, state="S", comm="MainThread")
NODE = "/usr/bin/node"


@pytest.mark.parametrize(
    ("argv", "exe", "agent"),
    [
        (["/lib/@anthropic-ai/claude-code/bin/claude.exe", "daemon", "run"], None, "claude"),
        (["claude bg-spare", "--bg-spare"], None, "claude"),
        (["2.1.358"], "/home/dev/.local/share/claude/versions/2.1.358", "claude"),
        (["node", "/lib/@anthropic-ai/claude-code/cli.js"], NODE, "claude"),
        (["node", "/lib/@openai/codex/bin/codex.js"], NODE, "codex"),
        (["./codex-aarch64-unknown-linux-musl", "app-server"], None, "codex"),
        (["openclaw-gateway", ""], None, "openclaw"),
        (["openclaw-tui", ""], NODE, "openclaw"),
        (["node", "/lib/openclaw/dist/index.js", "gateway"], NODE, "openclaw"),
        (["node", "--max-old-space-size=99", "/lib/@google/gemini-cli/bundle/gemini.js"], NODE, "gemini"),
        (["/lib/opencode-ai/bin/opencode.exe"], None, "opencode"),
        (["vim", "claude"], "/usr/bin/vim", None),
        (["claude-monitor"], "/usr/bin/claude-monitor", None),
        (["not-claude.exe"], None, None),
        (["2.1.358"], "/opt/other/versions/2.1.358", None),
        (["python", "/home/dev/claude/versions/001_migration.py"], "/usr/bin/python", None),
        (["node", "/home/dev/claude/cli.js"], NODE, None),
        (["codex-viewer"], "/home/dev/codex/codex-viewer", None),
        (["openclaw-backup"], "/usr/bin/openclaw-backup", None),
        (["node", "/usr/bin/openclaw-backup"], NODE, None),
        (["tail", "-f", "/lib/openclaw/dist/index.js"], "/usr/bin/tail", None),
    ],
)
def test_every_form_of_an_agent_has_its_name_and_nothing_else_does(monkeypatch, argv, exe, agent):
    monkeypatch.setattr(ProcessInfo, "argv", lambda self: argv)
    monkeypatch.setattr(ProcessInfo, "exe", lambda self: exe)
    assert agent_of(PROCESS) == agent


def test_a_unique_label_outlasts_a_new_name_and_does_not_fit_a_reused_pid():
    text = unique_label(PROCESS)
    assert has_unique_label(PROCESS._replace(comm="renamed"), text)
    assert not has_unique_label(PROCESS._replace(start=10.51), text)
