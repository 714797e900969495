"""Unpacks the servers into a folder that is kept between runs. Nothing is installed, and none of their code runs."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ENGINES = "docker.io containerd runc tini podman conmon libsubid4 libgpgme11 libassuan0 libyajl2 busybox-static"
KUBERNETES = "kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4 kubernetes-helm=4 docker-compose=5"
TIMEOUT = 900


def engines(cache: Path) -> Path:
    """Docker and Podman, with a root file system of BusyBox in busybox.tar."""

    def make(folder):
        _unpack(ENGINES.split(), folder)
        _archive_with_busybox(folder / "rootfs", folder, folder / "busybox.tar")

    return _once(cache / "engines", ENGINES, make)


def kubernetes(cache: Path) -> Path:
    """The control plane, kubectl, Helm and Compose."""

    def make(folder):
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba, to fetch Kubernetes")
        places = ["--root-prefix", cache / "mamba", "--prefix", folder / "env"]
        _run("micromamba", "create", "--yes", "--quiet", *places, "--channel", "conda-forge", *KUBERNETES.split())

    return _once(cache / "kubernetes", KUBERNETES, make) / "env"


def python_base(cache: Path) -> Path:
    """Debian's Python as a root file system, in place of the Dockerfile's base image, which needs a registry."""

    def make(folder):
        tools = engines(cache)
        needed = _apt("apt-cache", "depends", "--recurse", "--important", "python3-venv")
        _unpack(sorted(set(re.findall(r"^[a-z0-9][^\s:]*$", needed, re.M))), folder / "rootfs")
        _archive_with_busybox(folder / "rootfs", tools, folder / "base.tar")

    return _once(cache / "python-base", "python3-venv", make) / "base.tar"


def wheels(cache: Path) -> Path:
    """What the Dockerfile would download, for Debian 12's Python: a build in private namespaces has no network."""
    lock = (ROOT / "requirements.lock").read_text()

    def make(folder):
        if sys.version_info[:2] != (3, 11):
            pytest.skip("needs Python 3.11, to fetch wheels for the image")
        (pins := folder / "pins.txt").write_text(re.sub(r" \\\n\s+--hash=\S+", "", lock))
        pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        _run(*pip, "wheel", "--only-binary=:all:", "--constraint", pins, "--wheel-dir", folder, ROOT, "hatchling")
        for own in folder.glob("spend_watchdog-*"):  # The image is built from the checkout.
            own.unlink()

    return _once(cache / "wheels", lock, make)


def _once(folder: Path, recipe: str, make: Callable[[Path], None]) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    done = folder / f"done-{sha256(recipe.encode()).hexdigest()[:12]}"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def _unpack(packages: list[str], folder: Path) -> None:
    (debs := folder / "debs").mkdir(parents=True)
    _apt("apt-get", "download", *packages, cwd=debs)
    for deb in debs.iterdir():
        _run("dpkg", "--extract", deb, folder)
    shutil.rmtree(debs)


def _apt(*command, cwd=None) -> str:
    if not shutil.which("apt-get") or platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
        pytest.skip("needs Debian 12, whose packages of Docker and Podman it unpacks")
    try:
        return _run(*command, cwd=cwd)
    except subprocess.CalledProcessError:  # The lists of packages are missing or stale.
        _run("apt-get", "update")
        return _run(*command, cwd=cwd)


def _archive_with_busybox(root: Path, tools: Path, archive: Path) -> None:
    for name in ("bin", "tmp"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "tmp").chmod(0o1777)
    shutil.copy(tools / "bin/busybox", root / "bin")
    for name in ("sh", "sleep", "sed", "rm", "mkdir", "chown", "cat", "touch", "id"):
        if not os.path.lexists(root / "bin" / name):
            (root / "bin" / name).symlink_to("busybox")
    _run("tar", "--create", "--file", archive, "--directory", root, ".")
    shutil.rmtree(root)


def _run(*command, cwd=None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT).stdout
