"""Decides which web pages may call the HTTP port."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from warmturn_server.errors import Reason, StartupError, quoted
from warmturn_server.frontend.http.errors import HttpError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*@\s]+")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")  # which browsers leave out
_PORT = re.compile(r":\d*$")
# No one else can point these at this machine. Docker's is how a container reaches it.
_LOCAL_NAME = re.compile(r"(.*\.)?localhost\.?|host\.docker\.internal|")


@dataclass(frozen=True)
class BrowserPolicy:
    """A page can send some requests without a CORS preflight, and without keys the server would carry them out."""

    origins: tuple[str, ...]
    has_keys: bool
    is_local_only: bool  # being on loopback is all that protects the server

    @classmethod
    def parse(cls, text: str, *, has_keys: bool, is_local_only: bool) -> "BrowserPolicy":
        """Reads `--http-origins`."""
        origins = [
            _DEFAULT_PORT.sub(r"\1\2", item.removesuffix("/")) for item in text.lower().replace(",", " ").split()
        ]
        for origin in origins:
            if not _ORIGIN.fullmatch(origin):
                raise StartupError(f"--http-origins has {quoted(origin)}: give origins such as https://chat.example")
        if "*" in origins and not has_keys:
            raise StartupError("--http-origins '*' needs --api-keys, or any web page could read and change sessions")
        return cls(tuple(origins), has_keys, is_local_only)

    def check(self, headers: Mapping[str, str]) -> None:
        """Raises for a request that a strange web page may have sent."""
        if not self.has_keys and (origin := headers.get("origin")) is not None and origin not in self.origins:
            message = f"pages of {quoted(origin)} may not call this server: name them in --http-origins"
            raise HttpError(403, "origin_not_allowed", message, reason=Reason.UNAUTHENTICATED)
        # A page can point its own name at loopback (DNS rebinding), and then has the server's origin.
        if self.is_local_only and not _is_local(host := headers.get("host", "")):
            message = f"to be called as {quoted(host)}, this server needs --api-keys or --allow-unauthenticated"
            raise HttpError(403, "host_not_allowed", message, reason=Reason.UNAUTHENTICATED)


def _is_local(host: str) -> bool:
    name = _PORT.sub("", host.lower())
    try:
        return bool(_LOCAL_NAME.fullmatch(name) or ipaddress.ip_address(name.strip("[]")))
    except ValueError:
        return False
