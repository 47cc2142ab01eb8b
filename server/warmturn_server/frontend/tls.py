"""Loads the server's TLS certificate, and reloads it when its files change."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path

from warmturn_server.errors import StartupError
from warmturn_server.util.watched import Watched


@dataclass(frozen=True)
class Certificate:
    """The validated TLS files: as PEM for gRPC, and as a context for HTTP."""

    chain: bytes
    private_key: bytes
    client_ca: bytes | None
    context: ssl.SSLContext


def watch_certificate(cert: Path | None, key: Path | None, client_ca: Path | None) -> Watched[Certificate] | None:
    """Returns the server's certificate, or None for plaintext."""
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")

    def parse(*contents: bytes) -> Certificate:
        chain, private_key, *authorities = (content.removeprefix(b"\xef\xbb\xbf") for content in contents)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _load_pair(context, chain, private_key, f"{cert} and {key}")
        for authority in authorities:
            _require_clients_of(context, authority, str(client_ca))
        return Certificate(chain, private_key, next(iter(authorities), None), context)

    return Watched("TLS files", [cert, key, *([client_ca] if client_ca else [])], parse)


def _load_pair(context: ssl.SSLContext, chain: bytes, private_key: bytes, names: str) -> None:
    with os.fdopen(os.memfd_create("tls"), "wb") as file:
        file.write(chain + b"\n" + private_key)
        file.flush()
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=lambda: b"")
        except OSError as error:
            raise StartupError(f"{names} must be a PEM certificate and its unencrypted key: {error}") from error


def _require_clients_of(context: ssl.SSLContext, authority: bytes, name: str) -> None:
    try:
        context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except (OSError, ValueError) as error:
        raise StartupError(f"{name} must hold PEM certificates: {error}") from error
    context.verify_mode = ssl.CERT_REQUIRED
