"""Installs each peer, pinned, in a folder of its own, unless it is there already."""

import subprocess
import sys
import venv

PYTHON = {
    "agentbudget": {"agentbudget": "0.4.0", "openai": "3.76.1"},
    "litellm": {"litellm[proxy]": "1.108.22"},
    "c7n": {"c7n": "0.9.53"},
}
CCUSAGE = "20.0.24"
PORTKEY = "1.15.2"


def version(name):
    return next(iter(PYTHON[name].values()))


class Peers:
    def __init__(self, folder):
        self.folder = folder.absolute()

    def python(self, name):
        """The peer's virtual environment."""
        home, pins = self.folder / name, PYTHON[name]
        installed = (
            f"lib/*/site-packages/{package.partition('[')[0]}-{pin}.dist-info" for package, pin in pins.items()
        )
        if not all(any(home.glob(pattern)) for pattern in installed):
            print(f"Installing {name} in {home}", file=sys.stderr)
            venv.create(home, with_pip=True, symlinks=True)
            pip = [home / "bin/python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, *(f"{package}=={pin}" for package, pin in pins.items())], check=True)
        return home

    def ccusage(self):
        return str(self._npm("ccusage", CCUSAGE) / "node_modules/.bin/ccusage")

    def portkey(self):
        return str(self._npm("@portkey-ai/gateway", PORTKEY))

    def _npm(self, package, pin):
        home = self.folder / f"{package.lstrip('@').partition('/')[0]}-{pin}"
        if not (home / "node_modules" / package).exists():
            print(f"Installing {package} in {home}", file=sys.stderr)
            npm = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", "--prefix", home]
            subprocess.run([*npm, f"{package}@{pin}"], check=True)
        return home
