"""Keys and certificates. One authority for each federation signs every member's."""

import datetime
import ipaddress
import os
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hfmarl.errors import UserError

Kind = Literal["head", "device", "site"]
PEM = serialization.Encoding.PEM
# A device without a battery-backed clock boots in 1970, and must still accept its peers.
VALID_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
MEMBER_DAYS = 825
AUTHORITY_DAYS = 7300
HOST_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}")
RENEW = "Renew it with `hfmarl deploy keygen` and `hfmarl deploy enrol`, or set this host's clock if that is wrong."


@dataclass(frozen=True)
class Credentials:
    folder: Path

    @property
    def authority(self) -> Path:
        return self.folder / "authority.pem"

    @property
    def certificate(self) -> Path:
        return self.folder / "certificate.pem"

    @property
    def key(self) -> Path:
        """The key that goes with the certificate. A new one waits beside the old until it has been enrolled."""
        with suppress(OSError, ValueError):
            waiting = serialization.load_pem_private_key(self._next_key.read_bytes(), None)
            if _openssh(waiting.public_key()) == self.public_key():
                return self._next_key
        return self.folder / "key.pem"

    @property
    def _next_key(self) -> Path:
        return self.folder / "next-key.pem"

    def client_context(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_CLIENT)

    def server_context(self) -> ssl.SSLContext:
        return self._context(ssl.PROTOCOL_TLS_SERVER)

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(self.authority)
            context.load_cert_chain(self.certificate, self.key)
        except OSError as error:
            raise UserError(
                f"The key and certificates in {self.folder} are missing, damaged or do not belong together "
                f"({error.strerror}). Enrol this member again with `hfmarl deploy enrol`."
            ) from None
        return context

    def expiry_problem(self) -> str | None:
        try:
            expiry = x509.load_pem_x509_certificate(self.certificate.read_bytes()).not_valid_after_utc
        except (OSError, ValueError):
            # It may be half copied, in a renewal. That must not stop a running member.
            return f"{self.certificate} is missing or damaged. Copy it again from the operator."
        if expiry < datetime.datetime.now(datetime.UTC):
            return f"{self.certificate} expired on {expiry:%Y-%m-%d}. {RENEW}"
        return None

    def public_key(self) -> str:
        return public_key_of(ssl.PEM_cert_to_DER_cert(self.certificate.read_text()))

    def make_key(self) -> bytes:
        """Write a new private key, and return a signing request for it."""
        self._next_key.unlink(missing_ok=True)
        return _request(_write_key(self.key))

    def make_next_key(self) -> bytes:
        """The same, but the member goes on with its present key until the new certificate is in place."""
        if self.key == self._next_key:
            self._next_key.replace(self.folder / "key.pem")
        return _request(_write_key(self._next_key))


@dataclass(frozen=True)
class Authority:
    """Its key stays with the operator, and goes into no bundle."""

    folder: Path

    @classmethod
    def create(cls, folder: Path) -> "Authority":
        own = Credentials(folder)
        key, name = _write_key(own.key), _name("hfmarl federation")
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        certificate = (
            _builder(name, name, key.public_key(), AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
        )
        own.authority.write_bytes(certificate.sign(key, hashes.SHA384()).public_bytes(PEM))
        return cls(folder)

    def issue(self, folder: Path, name: str, kind: Kind, hosts: Sequence[str] = (), days: int = MEMBER_DAYS) -> str:
        """Give a member's folder a new key and its certificate. Returns the public key."""
        return self.sign(Credentials(folder).make_key(), folder, name, kind, hosts, days)

    def sign(
        self, request: bytes, folder: Path, name: str, kind: Kind, hosts: Sequence[str] = (), days: int = MEMBER_DAYS
    ) -> str:
        """Put a certificate for the key in a signing request into a member's folder. Returns the public key."""
        public = _requested(request)
        own, member = Credentials(self.folder), Credentials(folder)
        key = serialization.load_pem_private_key(own.key.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        issuer = x509.load_pem_x509_certificate(own.authority.read_bytes()).subject
        # A device's certificate cannot pass for a server's.
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH, *([ExtendedKeyUsageOID.SERVER_AUTH] if hosts else [])]
        builder = (
            _builder(_name(name, kind), issuer, public, days)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        )
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(map(_host_name, hosts)), critical=False)
        certificate = builder.sign(key, hashes.SHA384())
        member.certificate.write_bytes(certificate.public_bytes(PEM))
        member.authority.write_bytes(own.authority.read_bytes())
        return member.public_key()


def public_key_of(der_certificate: bytes) -> str:
    """In OpenSSH format, which Flower's node authentication takes too."""
    return _openssh(x509.load_der_x509_certificate(der_certificate).public_key())


def requested_key(request: bytes) -> str:
    return _openssh(_requested(request))


def _openssh(key: PublicKeyTypes) -> str:
    return key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH).decode()


def _request(key: ec.EllipticCurvePrivateKey) -> bytes:
    request = x509.CertificateSigningRequestBuilder().subject_name(_name("request"))
    return request.sign(key, hashes.SHA384()).public_bytes(PEM)


def _requested(request: bytes) -> ec.EllipticCurvePublicKey:
    try:
        parsed = x509.load_pem_x509_csr(request)
        key, signed = parsed.public_key(), parsed.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise UserError("That is not a signing request. `hfmarl deploy keygen BUNDLE` writes one.") from None
    if not (signed and isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise UserError("The request is not signed by an ECDSA P-384 key. `hfmarl deploy keygen` makes one.")
    return key


def identity_of(der_certificate: bytes) -> tuple[str, str]:
    """The kind and name that the authority gave a member."""
    subject = x509.load_der_x509_certificate(der_certificate).subject
    kind, name = (
        subject.get_attributes_for_oid(oid) for oid in (NameOID.ORGANIZATIONAL_UNIT_NAME, NameOID.COMMON_NAME)
    )
    return str(kind[0].value), str(name[0].value)


def explain(error: BaseException) -> str:
    """Why a connection failed, with the mend."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    text = " ".join(map(str, causes)).lower().replace("_", " ")
    if "certificate expired" in text:
        return f"it says that this member's certificate has expired. {RENEW}"
    if "certificate has expired" in text:
        return f"its certificate has expired. {RENEW}"
    if "mismatch" in text and "certificate" in text:
        return "its certificate is for another address. Use the address that `hfmarl deploy init` was given."
    if "certificate verify failed" in text or "unknown ca" in text:
        return "it belongs to another federation. Use bundles from one `hfmarl deploy init`."
    reason = str(error) or type(error).__name__
    return f"it cannot be reached ({reason}). Check that it is running, and its address and firewall."


def _write_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file that is written over keeps its old mode.
    path.unlink(missing_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        file.flush()
        os.fsync(file.fileno())
    return key


def _name(common: str, kind: str | None = None) -> x509.Name:
    unit = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, kind)] if kind else []
    return x509.Name([*unit, x509.NameAttribute(NameOID.COMMON_NAME, common)])


def require_host_name(host: str) -> None:
    try:
        address = ipaddress.ip_address(host)
        usable = not (address.is_unspecified or address.is_multicast or "%" in host)
    except ValueError:
        labels = host.split(".")
        usable = len(host) <= 253 and not labels[-1].isdigit() and all(map(HOST_LABEL.fullmatch, labels))
    if not usable:
        raise UserError(
            f"{host!r} is not a host name or an IP address that other members could call. Leave any port out."
        )


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, days: int
) -> x509.CertificateBuilder:
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=days)
    builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), VALID_FROM, expiry)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
