"""The README's `uvx` line. It downloads the dependencies, so `make test-uvx` runs it and `make test` does not."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = dict(os.environ)  # Taken before the tests seal it, because uv needs the user's proxy and index.


@pytest.mark.timeout(600)
def test_the_uvx_line_of_the_readme_runs_the_demo_from_a_git_url(tmp_path):
    # A repository of its own, so that edits that are not yet committed are tested too.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    for step in ("init", "add .", "-c user.name=Test -c user.email=test@example.com commit -m Test"):
        subprocess.run(["git", *step.split()], cwd=repository, check=True, capture_output=True)

    line = re.search(r"^uvx [^#\n]*", (ROOT / "README.md").read_text(), re.M)[0]
    program, *arguments = line.replace("REPOSITORY_URL", repository.as_uri()).split()
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=tmp_path,
        env=ENVIRONMENT | {"UV_CACHE_DIR": str(tmp_path / "cache"), "UV_PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "killed" in done.stdout
