"""Installs pinned agents, and the Node.js that they run on, into a folder that is kept between runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.real.sandbox import Sandbox

NODE = "nodejs=24.16"
TIMEOUT = 900
# All of the environment that a download is given.
NETWORK_VARIABLES = {"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE"}
NETWORK_VARIABLES |= {"PIP_INDEX_URL", "PIP_CERT"}


@dataclass(frozen=True)
class Npm:
    name: str
    version: str
    needs_script: bool = True

    def install(self, cache: Path, program: str) -> list[Path]:
        """Installs it unless it is there, and gives the folders that it needs on the PATH."""
        node, folder = _install_node(cache), cache / program
        if self._version_in(folder) != self.version:
            (folder / "done").unlink(missing_ok=True)
            with tempfile.TemporaryDirectory() as scratch, closing(Sandbox(Path(scratch))) as sandbox:
                sandbox.add_to_path(node)
                self._download(folder, node, sandbox.env)
                # The agent's install script runs only in the sandbox, and those of its dependencies never.
                if self.needs_script:
                    sandbox.run("npm", "rebuild", "--prefix", str(folder), self.name)
            (folder / "done").touch()
        return [folder / "node_modules/.bin", node]

    def _version_in(self, folder: Path) -> str | None:
        if not (folder / "done").exists():
            return None
        return json.loads((folder / "node_modules" / self.name / "package.json").read_text())["version"]

    def _download(self, folder: Path, node: Path, clean: dict[str, str]) -> None:
        npm = [str(node / "node"), str(node / "npm")]
        registry = subprocess.check_output([*npm, "config", "get", "registry"], text=True).strip()
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--registry", registry, "--prefix", str(folder)]
        command = [*npm, "install", *options, f"{self.name}@{self.version}"]
        subprocess.run(command, env=clean | _network(), check=True, timeout=TIMEOUT)


@dataclass(frozen=True)
class Pip:
    name: str
    version: str

    def install(self, cache: Path, program: str) -> list[Path]:
        folder = cache / program
        done = folder / f"done-{self.version}"
        if not done.exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            # Only wheels, so that none of the package's code runs outside the sandbox.
            command = [folder / "bin/pip", "install", "--quiet", "--only-binary=:all:", f"{self.name}=={self.version}"]
            with tempfile.TemporaryDirectory() as home:
                subprocess.run(command, env={"HOME": home} | _network(), check=True, timeout=TIMEOUT)
            # A folder of its own, or the agent's Python would hide the product's.
            (folder / "path").mkdir()
            (folder / "path" / program).symlink_to(folder / "bin" / program)
            done.touch()
        return [folder / "path"]


def _network() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.upper() in NETWORK_VARIABLES}


def _install_node(cache: Path) -> Path:
    folder = cache / "node"
    if not (folder / "bin/npm").exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"needs micromamba to install {NODE}, or that Node.js unpacked in {folder}")
        command = ["micromamba", "create", "--yes", "--quiet", "--root-prefix", cache / "mamba", "--prefix", folder]
        subprocess.run([*command, "--channel", "conda-forge", NODE], check=True, timeout=TIMEOUT)
    return folder / "bin"
