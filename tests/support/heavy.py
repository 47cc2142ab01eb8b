"""Requests that are within every limit and cost a server as much as they can."""

import hashlib
import json
import resource
from contextlib import contextmanager

import warmturn
from tests.support.processes import peak_mb


def write_keys(path, quotas_by_tenant):
    """Writes a keys file, and returns its path. `key_of` gives each tenant's key."""
    tables = (
        f'[tenants.{name}]\nkeys = ["{key_of(name)}"]\n' + "".join(f"{quota} = {n}\n" for quota, n in quotas.items())
        for name, quotas in quotas_by_tenant.items()
    )
    path.write_text("".join(tables))
    return path


def key_of(tenant):
    return f"{tenant}-key-0123456789"


def connect(server, tenant):
    return warmturn.Client(server.address, api_key=key_of(tenant), timeout=300, retry_seconds=0)


def credentials(tenant):
    return [("authorization", f"Bearer {key_of(tenant)}")]


@contextmanager
def growing_by_less_than(server, megabytes):
    """Checks the peak of the server's resident memory during the block."""
    before = peak_mb(server, reset=True)
    yield
    growth = peak_mb(server) - before
    assert growth < megabytes, f"it grew by {growth:.0f} MB"


def with_descriptors(command, soft, hard):
    """Returns a command that runs under these limits. This process and its other children get all that they may."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return ["sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh", *command]


def many_arrays(depth=1, size=4_000_000):
    """A chat's body with `size` bytes of empty arrays, each nested `depth` deep."""
    return b'{"model":"m","messages":[%s[]]}' % ((b"[" * depth + b"]" * depth + b",") * (size // (2 * depth + 1)))


def costly_schema(salt=0):
    """One whose compile runs into the limit on CPU time."""
    patterns = {f"^k{salt}_{number}_[a-z]+$": {"type": "integer"} for number in range(300)}
    return json.dumps({"type": "object", "patternProperties": patterns})


def long_export(num_messages, text="Hi", num_kept=40):
    """An export of a `drop_oldest` session whose prompt holds the last `num_kept` messages."""
    header = {
        "id": "long",
        "created_at": "2026-01-01T00:00:00Z",
        "setup": {"settings": {"context_policy": "drop_oldest"}},
        "num_omitted": num_messages - num_kept,
    }
    pair = "".join(json.dumps({"role": role, "text": text}) + "\n" for role in ("user", "assistant"))
    lines = f"warmturn-session 1\n{json.dumps(header)}\n{pair * (num_messages // 2)}".encode()
    return lines + b"sha256 %s\n" % hashlib.sha256(lines).hexdigest().encode()
