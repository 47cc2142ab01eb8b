"""Divides the file descriptors among the ports, so that a full port leaves the others and the store theirs."""

import functools
import resource

# Nearly a third stays for the store, cache files and child processes.
HTTP_SHARE, GRPC_SHARE, SIDE_PORT_SHARE = 3 / 8, 1 / 4, 1 / 32
# For a new connection's TLS handshake and first headers.
HANDSHAKE_SECONDS = 10
_WANTED = 1 << 16


def max_connections(share: float) -> int:
    """Returns how many connections a port with this share may have open. The first call raises the soft limit."""
    return max(1, int(share * _raised_limit()))


@functools.cache
def _raised_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit := max(soft, min(hard, _WANTED)), hard))
    return limit
