"""A private certificate authority, the broker's certificate, and the operator's update key."""

import base64
import ipaddress
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmq.errors import InputError

# For a clock that is a little slow, or set to local time.
_BACKDATING = timedelta(days=1)
_LIFETIME = timedelta(days=20 * 365)
_LABEL = r"(?!-)[a-z0-9_-]{1,63}"


class Pair(NamedTuple):
    """Both in PEM form."""

    certificate: bytes
    key: bytes


def check_host(host: str) -> str:
    """An IP address or a host name, as a certificate spells it."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
        if not (address.is_unspecified or "%" in host):
            return str(address)
    except ValueError:
        with suppress(UnicodeError):
            name = host.encode("idna").decode().lower().removesuffix(".")
            if re.fullmatch(rf"({_LABEL}\.)*(?!\d+$){_LABEL}", name) and len(name) <= 253:
                return name
    raise InputError(
        f"--host {host!r} cannot be used: give a host name or IP address by which devices reach "
        "the broker, without a scheme or port."
    )


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"fedmq CA {secrets.token_hex(4)}")
    draft = _draft(name, key, None, authority=True).issuer_name(name)
    return _pair(draft.sign(key, hashes.SHA256()), key)


def issue(authority: Pair, hosts: Sequence[str], valid_from: datetime | None = None) -> Pair:
    """A certificate for a broker that is reached as any of `hosts`."""
    issuer = x509.load_pem_x509_certificate(authority.certificate)
    signer = serialization.load_pem_private_key(authority.key, None)
    if not isinstance(signer, ec.EllipticCurvePrivateKey) or (
        signer.public_key() != issuer.public_key()
    ):
        raise ValueError("the key is not the authority's")
    key = ec.generate_private_key(ec.SECP256R1())
    draft = (
        _draft(_name("fedmq broker"), key, valid_from, authority=False)
        .issuer_name(issuer.subject)
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, hosts)), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    return _pair(draft.sign(signer, hashes.SHA256()), key)


def new_update_key() -> tuple[bytes, str]:
    """The private half in PEM form, and the public half as a join file has it."""
    key = ed25519.Ed25519PrivateKey.generate()
    return _pem(key), base64.b64encode(key.public_key().public_bytes_raw()).decode()


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, start: datetime | None, *, authority: bool
) -> x509.CertificateBuilder:
    """With the extensions that strict verification, Python 3.13's default, insists on."""
    start = start or datetime.now(UTC) - _BACKDATING
    usage = x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + _LIFETIME)
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pair(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> Pair:
    return Pair(certificate.public_bytes(serialization.Encoding.PEM), _pem(key))


def _pem(key: ec.EllipticCurvePrivateKey | ed25519.Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
