"""Parses and checks the addresses that the server listens on."""

import errno
import ipaddress
import socket
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted


@dataclass(frozen=True)
class Address:
    """A host and a port. An IPv6 host is in brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, allow_unauthenticated: bool, flag: str = "--listen") -> "Address":
        """Reads HOST:PORT. Refuses a host beyond loopback unless `allow_unauthenticated`."""
        host, colon, port = text.strip().rpartition(":")
        is_bare_ipv6 = ":" in host and not host.startswith("[")
        if is_bare_ipv6 or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 65536):
            raise StartupError(f"{flag} {quoted(text)} must be HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051")
        # For a name with two addresses, gRPC is content to bind one and leave the other to a rival.
        address = cls("127.0.0.1" if not colon or host.lower() == "localhost" else host or "[::]", int(port))
        if not address.is_loopback and not allow_unauthenticated:
            raise StartupError(
                f"{flag} {address} is reachable from other machines, where anyone could read and change every "
                "session: give --api-keys or --tls-client-ca, or add --allow-unauthenticated if the network is trusted"
            )
        return address

    @classmethod
    def for_side_port(cls, text: str, flag: str) -> "Address":
        """Reads the address of the health or metrics port, which need no authentication, and checks that it is free."""
        return cls.parse(text, allow_unauthenticated=True, flag=flag).require_free()

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    @property
    def family(self) -> socket.AddressFamily:
        """The family of a socket that listens on it."""
        return socket.AF_INET6 if self.host.startswith("[") else socket.AF_INET

    @property
    def for_bind(self) -> tuple[str, int]:
        """The host and port as `socket.bind` takes them."""
        return self.host.strip("[]"), self.port

    def require_free(self) -> "Address":
        """Fails now, not after a long download, if the port is taken. Returns it with a real port for 0."""
        try:
            with socket.socket(self.family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(self.for_bind)
                return Address(self.host, probe.getsockname()[1])
        except OSError as error:
            if self.host == "[::]" and error.errno == errno.EAFNOSUPPORT:  # gRPC makes do with IPv4 too
                return Address("0.0.0.0", self.port).require_free()
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise StartupError(f"cannot listen on {self}: {cause}") from error

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"
