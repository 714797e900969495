import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from spend_watchdog.cli.main import COMMANDS, main
from tests.support.host import PROGRAM

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_shows_an_example(command):
    result = CliRunner().invoke(main, [*command, "--help"])
    assert result.exit_code == 0
    assert " ".join(["spend-watchdog", *command]) in result.output.partition("Example")[2]


def test_version():
    assert CliRunner().invoke(main, ["--version"]).output.startswith("spend-watchdog 0.")


@pytest.mark.slow
def test_the_demo_passes_from_a_wheel_built_from_the_sdist_and_leaves_nothing_behind(host, tmp_path):
    def build(source, kind):
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", str(tmp_path / "dist")]
        subprocess.run(command, cwd=source, check=True, capture_output=True)

    build(ROOT, "sdist")
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    build(next(tmp_path.glob("source/*")), "wheel")
    zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/spend_watchdog/systemd/spend-watchdog.service").exists()
    (scratch := tmp_path / "scratch").mkdir()
    environment = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(scratch)}
    demo = host.spawn([*PROGRAM, "demo"], env=environment, cwd=scratch, stdout=subprocess.PIPE, text=True)
    shown = demo.communicate()[0]
    assert demo.returncode == 0
    for part in ("has passed 50%", "Slack | CRITICAL", "SMS   | CRITICAL", "killed 5 processes", "Killed again"):
        assert part in shown
    assert not list(scratch.iterdir())
    assert not host.alive(str(scratch))
