"""Where the server listens."""

import ipaddress
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, *, allow_unauthenticated: bool) -> "Address":
        host, colon, port = text.strip().rpartition(":")
        is_bare_ipv6 = ":" in host and not host.startswith("[")
        if is_bare_ipv6 or not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 65536):
            raise StartupError(f"--listen {quoted(text)} must be HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051")
        address = cls(host or ("[::]" if colon else "127.0.0.1"), int(port))
        if not address.is_loopback and not allow_unauthenticated:
            raise StartupError(
                f"--listen {address} is reachable from other machines, where anyone could read and change every "
                "session: add --allow-unauthenticated if the network is trusted"
            )
        return address

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"
