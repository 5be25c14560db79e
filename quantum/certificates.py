"""Makes and reads the server's TLS certificate."""

import ipaddress
import re
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from quantum.errors import ConfigError
from quantum.hints import shown

_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_MEND = "Replace it with `quantum cert create --replace NAME`, or correct the config."


def create(names: Sequence[str], days: int) -> tuple[bytes, bytes]:
    """A self-signed certificate and its key, as PEM. It can vouch for no other certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Quantum server")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # Hosts' clocks may be behind.
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(map(_general_name, names)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private


def check_pair(certificate: Path, key: Path) -> None:
    try:
        # An empty password makes an encrypted key an error, not a prompt.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise ConfigError(
            f"Cannot use the certificate {certificate} with the key {key}: {error}. {_MEND}"
        ) from None
    if (end := _chain(certificate)[0].not_valid_after_utc) < datetime.now(UTC):
        raise ConfigError(f"The certificate {certificate} expired on {end:%Y-%m-%d}. {_MEND}")


def names_in(certificate: Path) -> list[str]:
    """The host names and addresses that a certificate is for, less any wildcards."""
    extensions = (each.value for each in _chain(certificate)[0].extensions)
    names = (name for e in extensions if isinstance(e, x509.SubjectAlternativeName) for name in e)
    usable = (name for name in names if isinstance(name, x509.DNSName | x509.IPAddress))
    return [str(name.value) for name in usable if "*" not in str(name.value)]


def vouches_for_itself(certificate: Path) -> bool:
    """Whether the file's chain ends in a self-signed certificate, and not at an outside one."""
    last = _chain(certificate)[-1]
    return last.issuer == last.subject


def pem_of(certificate: Path) -> str:
    """The file's certificates, and nothing else that it may hold, such as a key."""
    pem = serialization.Encoding.PEM
    return "".join(each.public_bytes(pem).decode() for each in _chain(certificate))


def _chain(certificate: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(certificate.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the certificate {certificate}: {error}") from None


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        if _HOST_NAME.fullmatch(name.lower()):
            return x509.DNSName(name.lower())
    raise ConfigError(f"{shown(name)} is not a host name or an address. Give no scheme or port.")
