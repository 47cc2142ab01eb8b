"""Loads the server's TLS certificate, and reloads it when its files change."""

import os
import ssl
from pathlib import Path

import grpc

from warmturn_server.errors import StartupError
from warmturn_server.util.watched import Watched


def server_credentials(cert: Path | None, key: Path | None, client_ca: Path | None) -> grpc.ServerCredentials | None:
    """Returns the credentials for the main port, or None for plaintext."""
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")

    def parse(*contents: bytes) -> grpc.ServerCertificateConfiguration:
        chain, private_key, *authorities = (content.removeprefix(b"\xef\xbb\xbf") for content in contents)
        _check_pair(chain, private_key, f"{cert} and {key}")
        for authority in authorities:
            _check_authority(authority, str(client_ca))
        return grpc.ssl_server_certificate_configuration([(private_key, chain)], *authorities)

    watched = Watched("TLS files", [cert, key, *([client_ca] if client_ca else [])], parse)
    in_use = watched.get()

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake."""
        nonlocal in_use
        previous, in_use = in_use, watched.get()
        return None if in_use is previous else in_use

    return grpc.dynamic_ssl_server_credentials(in_use, if_changed, client_ca is not None)  # type: ignore[arg-type]


def _check_pair(chain: bytes, private_key: bytes, names: str) -> None:
    """Validates a certificate and its key, since gRPC would only say that the port cannot be bound."""
    with os.fdopen(os.memfd_create("tls"), "wb") as file:
        file.write(chain + b"\n" + private_key)
        file.flush()
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
                f"/proc/self/fd/{file.fileno()}", password=lambda: b""
            )
        except OSError as error:
            raise StartupError(f"{names} must be a PEM certificate and its unencrypted key: {error}") from error


def _check_authority(authority: bytes, name: str) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    except (OSError, ValueError) as error:
        raise StartupError(f"{name} must hold PEM certificates: {error}") from error
