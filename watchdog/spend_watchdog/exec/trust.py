"""Has the command trust the run's authority, beside all that it trusts already.

Each variable names a file that replaces a client's own list. So each gets a copy of that list, plus the authority.
"""

import configparser
import os
import re
import ssl
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import certifi

# These override the variables below, so they need the authority if the user has set them. Otherwise they stay unset,
# since they would also override a certificate in a program's own config file.
_EXTENDED_IF_SET = ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "CODEX_CA_CERTIFICATE")
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")


def trusting(authority: bytes, environment: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Writes the files into `folder`, and gives the variables that name them."""

    def given(name: str) -> list[str]:
        return [environment[name]] if environment.get(name) else []

    system = ssl.get_default_verify_paths()
    folders = environment.get("SSL_CERT_DIR", "").split(os.pathsep)
    # With no variable set, OpenSSL trusts the system's list, and most of Python trusts certifi's.
    usual = given("SSL_CERT_FILE") or [system.openssl_cafile, certifi.where(), *folders]
    lists = {
        "SSL_CERT_FILE": usual,
        "NODE_EXTRA_CA_CERTS": given("NODE_EXTRA_CA_CERTS"),
        # pip lets this variable override its own `cert` setting, so that certificate has to be in here too.
        "REQUESTS_CA_BUNDLE": given("REQUESTS_CA_BUNDLE")
        or given("CURL_CA_BUNDLE")
        or [*usual, certifi.where(), *given("PIP_CERT"), *_pip_certificates(environment)],
    } | {name: given(name) for name in _EXTENDED_IF_SET if given(name)}
    variables = {}
    for name, paths in lists.items():
        file = folder / f"{name.lower()}.pem"
        file.write_bytes(b"\n".join([*dict.fromkeys(_certificates(paths)), authority]))
        variables[name] = str(file)
    return variables


def _certificates(paths: Iterable[str]) -> Iterator[bytes]:
    """And nothing else in those files: one may hold a private key too, and every user can read the copy."""
    for path in (Path(os.path.expanduser(name)) for name in dict.fromkeys(paths) if name):
        # In a folder, OpenSSL reads the files that are named by a hash and a number.
        for file in sorted(path.glob("*.[0-9]")) if os.path.isdir(path) else [path]:
            with suppress(OSError):  # The command could not have read it either.
                yield from (match[0] for match in _CERTIFICATE.finditer(file.read_bytes()))


def _pip_certificates(environment: Mapping[str, str]) -> Iterator[str]:
    """The `cert` settings in pip's config files, those of each Python on the PATH included."""
    home = Path(environment.get("HOME", "/"))
    shared = environment.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    own = [environment.get("XDG_CONFIG_HOME") or home / ".config", home / "Library/Application Support"]
    folders = [Path("/etc"), home / ".pip", Path(".venv"), Path("venv"), *(Path(f, "pip") for f in [*shared, *own])]
    folders += [Path(programs).parent for programs in environment.get("PATH", "").split(os.pathsep)]
    for file in [*(folder / "pip.conf" for folder in folders), Path(environment.get("PIP_CONFIG_FILE", ""))]:
        settings = configparser.RawConfigParser()
        with suppress(configparser.Error, UnicodeError):  # pip will say what is wrong with it.
            settings.read(file)
            yield from (section["cert"] for section in settings.values() if "cert" in section)
