"""A certificate authority for one run. It can vouch only for the metered hosts, and no key of it is written down."""

import os
import secrets
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from spend_watchdog.exec.hosts import Host

_LIFETIME = timedelta(days=390)  # Some clients refuse a certificate that lasts over 398 days.
_SIGNS_ONLY_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)


class Authority(NamedTuple):
    certificate: bytes  # PEM, for the command to trust.
    server: ssl.SSLContext  # Answers as any of the hosts.


def make_authority(hosts: Sequence[Host], folder: Path) -> Authority:
    """The authority's key signs one certificate and is then dropped. `folder` gets only that certificate."""
    own_key, server_key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    # Clients look an issuer up by its name, and an `exec` inside another one trusts both.
    issuer = _name(f"spend-watchdog exec {secrets.token_hex(8)}")
    only_these_hosts = x509.NameConstraints(
        permitted_subtrees=[x509.DNSName(domain) for domain in sorted({host.domain for host in hosts})],
        excluded_subtrees=[x509.IPAddress(ip_network(everything)) for everything in ("0.0.0.0/0", "::/0")],
    )
    own = (
        _draft(issuer, issuer, own_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_SIGNS_ONLY_CERTIFICATES, critical=True)
        .add_extension(only_these_hosts, critical=True)
        .sign(own_key, SHA256())
    )
    names = [x509.DNSName(name) for name in sorted({host.name for host in hosts})]
    server = (
        _draft(_name("spend-watchdog exec proxy"), issuer, server_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(own_key.public_key()), critical=False)
        .sign(own_key, SHA256())
    )
    (folder / "proxy.pem").write_bytes(server.public_bytes(Encoding.PEM))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])  # The gateway speaks no HTTP/2, and clients fall back.
    with _piped(server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())) as key_path:
        context.load_cert_chain(folder / "proxy.pem", key_path)
    return Authority(own.public_bytes(Encoding.PEM), context)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _draft(subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + _LIFETIME,
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


@contextmanager
def _piped(secret: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path. This one leads to a pipe, so the key stays off the disk."""
    reading, writing = os.pipe()
    os.write(writing, secret)
    os.close(writing)
    try:
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)
