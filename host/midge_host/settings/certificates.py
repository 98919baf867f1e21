"""Reads an upstream's certificates and key, and writes them as every board can read them.

That is DER, one item after another, as MicroPython long had no reader for PEM.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from midge_host.common.errors import CommandError
from midge_host.settings import NodeSettings

# A board keeps them in its heap, and its own must fit one record of 4 KiB.
_MOST_BYTES = {"ca_file": 6000, "cert_file": 4000}
_MOST_RSA_BITS = 2048
_CURVES = ec.SECP256R1, ec.SECP384R1, ec.SECP521R1


def with_certificates_moved(
    settings: NodeSettings, put: Callable[[str, bytes], str]
) -> NodeSettings:
    """Return settings that name the converted files. put(name, content) returns where one is."""
    if not settings.get("upstreams"):
        return settings
    moved = settings.copy()
    moved["upstreams"] = [
        table
        | {
            key: put(f"{number}-{key.removesuffix('_file')}.der", content)
            for key, content in _converted(table)
        }
        for number, table in enumerate(settings["upstreams"], 1)
    ]
    return moved


def _converted(table: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    for key in filter(table.get, _MOST_BYTES):
        with _blaming(key, table[key], "a certificate in PEM or DER") as content:
            is_pem = b"-----BEGIN" in content
            chain = (
                x509.load_pem_x509_certificates(content)
                if is_pem
                else [x509.load_der_x509_certificate(content)]
            )
            der = b"".join(each.public_bytes(Encoding.DER) for each in chain)
            if len(der) > _MOST_BYTES[key]:
                raise CommandError(
                    f"its {len(chain)} certificates take {len(der):,} bytes, and a board has room "
                    f"for {_MOST_BYTES[key]:,}; keep only those that this broker needs"
                )
            for certificate in chain:
                _check_kind(certificate.public_key())
        yield key, der
        if key == "cert_file":
            yield "key_file", _private_key(table, chain[0])


def _private_key(table: Mapping[str, Any], certificate: x509.Certificate) -> bytes:
    key = "key_file" if "key_file" in table else "cert_file"
    with _blaming(key, table[key], "a private key in PEM or DER") as content:
        is_pem = b"-----BEGIN" in content
        load = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
        try:
            private = load(content, None)
        except TypeError:
            raise CommandError("the key has a password; remove that with `openssl pkey`") from None
        if isinstance(private, rsa.RSAPrivateKey) and private.key_size > _MOST_RSA_BITS:
            raise CommandError(
                f"signing with {private.key_size} bits of RSA would stop a board until its "
                f"watchdog fired; use an EC key on P-256, or RSA with {_MOST_RSA_BITS} bits"
            )
        if private.public_key() != certificate.public_key():
            raise CommandError("this is not the key of the first certificate in cert_file")
    # Only in this form does mbedTLS take a key again, as it must for each certificate of a chain.
    return private.private_bytes(Encoding.DER, PrivateFormat.TraditionalOpenSSL, NoEncryption())


def _check_kind(key: object) -> None:
    is_known_curve = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, _CURVES)
    if not (is_known_curve or isinstance(key, rsa.RSAPublicKey)):
        raise CommandError(
            "a board's TLS knows only RSA keys and the curves P-256, P-384 and P-521"
        )


@contextmanager
def _blaming(key: str, path: str, expected: str) -> Iterator[bytes]:
    """Yield a file's content, and name the file in whatever goes wrong with it."""
    try:
        yield Path(path).read_bytes()
    except OSError as error:
        raise CommandError(f"{key}: cannot read {path}: {error.strerror}") from None
    except ValueError, UnsupportedAlgorithm, x509.InvalidVersion:
        raise CommandError(f"{key}: {path} does not hold {expected}") from None
    except CommandError as error:
        raise CommandError(f"{key}: {path}: {error.message}") from None
