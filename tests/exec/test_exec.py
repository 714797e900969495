"""`exec`, as its user runs it."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
from contextlib import closing, suppress

import psutil
import pytest

from spend_watchdog.exec.outside import handoff_in
from tests.support import fast_loop
from tests.support.host import PROGRAM, eventually
from tests.support.slack import Slack, buttons

FAST_LOOP = [sys.executable, "-S", fast_loop.__file__]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")


def test_the_fast_loop_is_billed_at_most_its_limit(run, host, provider):
    assert run("--spend 50", [*FAST_LOOP, "--swallow"]) == 3
    assert 45 <= provider.billed <= 50
    assert "spend tripped: $" in run.err
    assert "spend-watchdog: spent $4" in run.err
    assert host.alive("") == []


def test_an_unpriced_model_is_stopped_too(run, provider):
    assert run("--spend 50", [*FAST_LOOP, "--model", "brand-new", "--swallow"]) == 3
    assert 0 < provider.billed <= 50
    assert "no price is known for model brand-new" in run.err
    assert "in a file, and name that with -c: prices:" in run.err


def test_repeats_stop_the_fast_loop_under_ten_dollars(run, provider):
    assert run("--repeats 5", [*FAST_LOOP, "--swallow"]) == 3
    assert 5 * 0.845 <= provider.billed < 10


def test_an_agent_that_makes_progress_is_left_alone(run, provider):
    assert run("--repeats 5", [*FAST_LOOP, "--progress", "--short", "--calls", "20"]) == 0
    assert run.err.startswith("spend-watchdog: spent $67.60 on 80 calls and 6,520,000 tokens in ")


def test_an_agent_that_needs_exactly_its_calls_gets_to_use_the_last_answer(run):
    assert run("--calls 2", run.script("ask(); ask(); time.sleep(0.1); print('done'); os._exit(0)")) == 3
    assert (run.out, "killed" in run.err) == ("done\n", False)
    assert "calls tripped: 2 of 2" in run.err


@linux
def test_at_the_limit_there_is_time_to_save_work_and_then_nothing_survives(run, host, provider):
    agent = """
        def save(*_):
            try:
                ask()
            except OSError as error:
                print("saved after", error.code)

        signal.signal(signal.SIGTERM, save)
        stubborn = "trap '' TERM; echo $$; while :; do sleep 1; done"
        subprocess.run(["sh", "-c", 'setsid env -i /bin/sh -c "$0" 2>&- &', stubborn.replace("done", "done >&-")])
        for _ in range(2):
            ask()
        time.sleep(300)
    """
    process = run.start("--calls 2 --grace 1s", run.script(agent))
    detached = psutil.Process(int(process.stdout.readline()))
    try:
        assert process.wait(60) == 3
        assert not detached.is_running() or detached.status() == psutil.STATUS_ZOMBIE
    finally:
        with suppress(psutil.Error):
            detached.kill()
    assert (process.stdout.read(), provider.calls, host.alive("")) == ("saved after 402\n", 2, [])


def test_the_time_limit_stops_an_agent_that_makes_no_call_and_says_so(run, host):
    assert run("--time 1s", ["sleep", "300"]) == 3
    assert "time tripped: ran for 1s" in run.err
    assert "no call came through" in run.err
    assert host.alive("") == []


@linux
def test_what_the_command_leaves_running_is_ended_and_what_it_did_not_start_is_not(run, host):
    inner = "sleep 301 >&- 2>&- & exit 7"
    outer = 'sleep 302 >&- 2>&- & exec "$@"'
    line = ["sh", "-c", outer, "sh", *PROGRAM, "exec", "--spend", "1", "sh", "-c", inner]
    process = host.spawn(line, run.env, stderr=subprocess.PIPE, text=True)
    assert "ended 1 process that the command left running" in process.communicate(timeout=60)[1]
    assert (process.returncode, len(host.alive("sleep 301")), len(host.alive("sleep 302"))) == (7, 0, 1)


def test_input_output_and_open_files_are_the_commands_own(run, tmp_path):
    with (tmp_path / "extra").open("w") as extra:
        code = f"import os; print(input().upper()); os.write({extra.fileno()}, b'kept')"
        process = run.start("--spend 1", [sys.executable, "-c", code], stdin=subprocess.PIPE, pass_fds=[extra.fileno()])
        assert process.communicate("hello\n", timeout=60)[0] == "HELLO\n"
    assert (process.returncode, (tmp_path / "extra").read_text()) == (0, "kept")


def test_a_signal_reaches_the_command_once_and_its_death_by_one_is_passed_on(run):
    agent = """
        signal.signal(signal.SIGINT, lambda *_: print("INT"))
        signal.signal(signal.SIGUSR1, lambda *_: print("USR1"))
        ask()
        print("ready")
        while True:
            time.sleep(0.05)
    """
    process = run.start("--spend 5", run.script(agent), start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    for send in (os.kill, os.killpg):
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "INT\n"
        os.kill(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "USR1\n"
    process.terminate()
    assert (process.wait(60), process.stdout.read()) == (-signal.SIGTERM, "")


@linux
def test_the_command_does_not_outlive_a_killed_exec(run, host):
    process = run.start("--spend 5", run.script("print('ready'); time.sleep(300)"))
    process.stdout.readline()
    process.kill()
    eventually(lambda: not host.alive(""))


class Terminal:
    """An interactive shell on a terminal of its own."""

    def __init__(self, run):
        self.master, slave = pty.openpty()
        login = f"import os; os.login_tty({slave}); os.execvp('bash', ['bash', '--norc', '--noediting', '-i'])"
        run.host.spawn([sys.executable, "-c", login], run.env | {"PS1": "$ "}, pass_fds=[slave])
        os.close(slave)
        self.seen = ""

    def type(self, keys, until):
        os.write(self.master, keys.encode())
        while until not in self.seen:
            assert select.select([self.master], [], [], 60)[0], self.seen
            self.seen += os.read(self.master, 4096).decode()
        self.seen = self.seen.partition(until)[2]


def test_typing_job_control_and_ctrl_c_work_at_a_terminal(run):
    agent = """
        import select, tty
        def prompt():
            print("say> ", end="")
            while not select.select([0], [], [], 0.05)[0]:  # Python misses a Ctrl-C that comes just as it blocks.
                pass
            return input()
        try:
            while line := prompt():
                if line == "suspend":
                    os.kill(os.getpid(), signal.SIGTSTP)
                if line == "raw":
                    tty.setraw(0)
                print("heard", line, ask()["model"])
        except KeyboardInterrupt:
            time.sleep(0.3)
            sys.exit(42)
    """
    terminal, command = Terminal(run), " ".join([*PROGRAM, "exec", "--calls", "4", "--", *run.script(agent)])
    terminal.type(f"{command}\n", "say> ")
    terminal.type("one\n", "heard one gpt-4-turbo\r\nsay> ")
    terminal.type("\x1a", "Stopped")
    terminal.type("fg\n", run.host.agent + "\r\n")
    terminal.type("two\n", "heard two gpt-4-turbo\r\nsay> ")
    terminal.type("suspend\n", "Stopped")
    terminal.type("fg\n", "heard suspend gpt-4-turbo\r\nsay> ")
    terminal.type("\x03", "spent $2.5")
    terminal.type("echo status $?\n", "status 42")
    terminal.type(f"{command.replace('--calls 4', '--calls 1')}\n", "say> ")
    terminal.type("raw\n", "spent $0.8")
    assert termios.tcgetattr(terminal.master)[3] & termios.ECHO
    os.close(terminal.master)


def test_a_config_lends_its_alerts_and_prices_and_nothing_else(run, host, provider):
    with closing(Slack()) as slack:
        host.configure(f"""
            mode: dry-run
            sources: {{api: {{type: openai, admin_key: "${{NOT_SET}}"}}}}
            alerts: {{team: {slack.settings()}}}
            prices: {{in-house: {{input: 100, output: 0}}}}
        """)
        assert run(f"--spend 50 -c {host.config}", [*FAST_LOOP, "--model", "in-house"]) == 3
    (post,) = slack.messages
    assert "spend tripped: $48.00 of $50.00 in this run" in post["text"]
    assert "resume" not in post["text"]
    assert (buttons(post), slack.sockets) == ({}, [])  # A socket would take presses that are meant for the daemon.
    assert (provider.calls, host.state_dir.exists()) == (6, False)


@pytest.mark.parametrize(
    ("flags", "command", "status", "message"),
    [
        ("--spend 1", ["no-such-program"], 127, "cannot run no-such-program"),
        ("--spend 1", [os.devnull], 126, "Permission denied"),
        ("--time 30", ["true"], 2, "needs a unit"),
        ("--spend 0", ["true"], 2, "more than zero"),
        ("--spend 1", [], 2, "COMMAND"),
        ("--host 10.0.0.1", ["true"], 2, "is not the name of an HTTPS host"),
    ],
)
def test_mistakes_get_a_message(run, flags, command, status, message):
    assert run(flags, command) == status
    assert message in run.err
    assert "Traceback" not in run.err


def test_a_proxy_that_is_no_url_is_refused_without_showing_its_password(run):
    run.env["HTTPS_PROXY"] = "http://ann:sec#ret@127.0.0.1:1"
    assert run("--spend 1", ["echo", "started"]) == 2
    assert (run.out, "is not a URL" in run.err, "sec" in run.err) == ("", True, False)


def test_a_warning_is_shown_while_the_command_still_runs(run):
    agent = """
        call("brand-new", [{"role": "user", "content": "Hi"}])
        sys.stdin.read()
    """
    process = run.start("--spend 50", run.script(agent), stdin=subprocess.PIPE)
    assert process.stderr.readline().startswith("spend-watchdog: no price is known for model brand-new")
    assert "no price" not in process.communicate(timeout=60)[1]


def test_after_a_full_screen_agent_is_killed_the_terminal_is_given_back_before_the_summary(run):
    agent = """
        import tty
        tty.setraw(0)
        print("\\x1b[?1049h\\x1b[?25l\\x1b[?1000h")
        ask()
        time.sleep(300)
    """
    terminal = Terminal(run)
    terminal.type(" ".join([*PROGRAM, "exec", "--calls", "1", "--", *run.script(agent), "\n"]), "\x1b[?1049h")
    for expected in ("\x1b[?1049l", "\x1b[?25h", "calls tripped: 1 of 1", "killed 1 process", "spent $0.8"):
        terminal.type("", expected)
    assert termios.tcgetattr(terminal.master)[3] & termios.ECHO
    os.close(terminal.master)


def test_a_subscriptions_dollars_are_marked_as_api_prices(run):
    agent = """
        from urllib.request import Request, urlopen
        body = b'{"model": "claude-sonnet-4-6", "max_tokens": 2000, "messages": []}'
        login = {"Authorization": "Bearer sk-ant-oat01-dummy"}
        urlopen(Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body, login)).read()
    """
    assert run("--spend 5", run.script(agent)) == 0
    assert "at API prices on 1 call" in run.err


def test_a_long_tool_result_is_cut_and_a_long_prompt_is_refused(run, provider):
    agent = """
        call("gpt-4-turbo", [{"role": "tool", "tool_call_id": "1", "content": "word " * 4000}])
        call("gpt-4-turbo", [{"role": "user", "content": "word " * 40_000}])
    """
    assert run("--spend 50 --max-tool-output 100 --max-input-tokens 20k", run.script(agent)) == 1
    [(_, _, _, body)] = provider.requests
    assert len(body) < 1500
    assert "refused a call whose context is over 20,000 tokens" in run.err


@pytest.fixture
def docker(run, tmp_path):
    """Not the real one. Like it, it only waits while the work goes on elsewhere."""
    path = tmp_path / "docker"
    path.write_text("#!/bin/sh\necho started\nsleep 300\n")
    path.chmod(0o755)
    return str(path)


def test_a_command_that_hands_its_work_to_a_service_is_not_started(run, docker):
    assert run("--spend 5", [docker, "run", "agent"]) == 2
    assert run.out == ""
    assert "`docker run` hands its work to a service" in run.err
    assert "inside the container" in run.err


def test_no_stop_is_reported_for_work_that_a_script_has_handed_to_a_service(run, docker):
    assert run("--time 1s", ["sh", "-c", f"{docker} run agent; true"]) == 3
    assert "NOT STOPPED: what `docker run` started may still be running" in run.err
    assert "killed" not in run.err


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("sudo docker compose -f agents.yml up", "docker up"),
        ("node /usr/bin/codex --remote=ws://localhost:1", "codex --remote"),
        ("claude work --bg", "claude --bg"),
        ("docker --context far container run agent", "docker run"),
        ("docker build -t start .", None),
        ("kubectl get pods -l run=agent", None),
        ("opencode run attach the logs", None),
        ("grep -r docker run", None),
    ],
)
def test_a_handoff_is_known_by_its_command_line(line, command):
    assert getattr(handoff_in(line.split()), "command", None) == command
