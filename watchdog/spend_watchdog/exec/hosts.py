"""The hosts whose connections `exec` decrypts and meters."""

import re
from typing import NamedTuple

_HTTPS = 443
_TYPED = re.compile(r"(?:https://)?((?:\*\.)?(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62})\.?(?::(\d{1,5}))?(?:/.*)?")


class Host(NamedTuple):
    name: str  # A leading `*.` stands for one label, as in a certificate.
    port: int = _HTTPS

    def __str__(self) -> str:
        return self.name if self.port == _HTTPS else f"{self.name}:{self.port}"

    @property
    def domain(self) -> str:
        return self.name.removeprefix("*.")

    def covers(self, other: "Host") -> bool:
        return other.port == self.port and self.name in (other.name, "*." + other.name.partition(".")[2])


def parse_host(text: str) -> Host:
    """Takes a base URL too, since that is what people have at hand."""
    match = _TYPED.fullmatch(text.lower())
    if not match or len(match[1]) > 253 or not 0 < (port := int(match[2] or _HTTPS)) < 65536:
        raise ValueError("is not the name of an HTTPS host, such as llm.example.com or llm.example.com:8443")
    return Host(match[1], port)
