"""Reads the file of tenants and API keys. No error quotes the file, since a misplaced key could be anywhere in it."""

import hashlib
import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from warmturn_server.errors import StartupError

_TENANT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_KEY = re.compile(r"[!-~]{16,512}")
_DIGEST = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)


@dataclass(frozen=True)
class Tenant:
    """A tenant and its quotas. None is no limit."""

    name: str
    max_sessions: int | None = None
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None
    max_stored_bytes: int | None = None
    models: frozenset[str] | None = None  # the names that it may use


_QUOTAS = [field.name for field in fields(Tenant)][1:-1]


@dataclass(frozen=True)
class Keys:
    """The tenants of a keys file, by key and by name."""

    by_digest: Mapping[bytes, Tenant]  # so that a lookup's time says nothing about a key
    by_name: Mapping[str, Tenant]

    def tenant_of(self, key: str) -> Tenant | None:
        """Returns the tenant that a key belongs to, if any."""
        return self.by_digest.get(_digest(key))


def parse_keys(path: Path, content: bytes) -> Keys:
    """Parses and validates the file's TOML. `path` is for error messages."""
    try:
        document = tomllib.loads(content.decode(json.detect_encoding(content)))
    except ValueError as error:
        place = re.search(r" \(at [\w ,]+\)$", str(error))
        raise StartupError(f"{path} is not valid TOML{place[0] if place else ''}") from None
    if document.keys() != {"tenants"} or not isinstance(tables := document["tenants"], dict):
        raise StartupError(f'{path} must hold only tables such as [tenants.NAME], each with keys = ["..."]')
    by_digest: dict[bytes, Tenant] = {}
    by_name = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        where = f"{path}, tenant {number}"
        by_name[name] = tenant = _read_tenant(where, name, table)
        for key in table["keys"]:
            if not (isinstance(key, str) and _KEY.fullmatch(key)) or (
                key.startswith("sha256:") and not _DIGEST.fullmatch(key)
            ):
                rule = "16 to 512 ASCII characters with no space, or sha256: and 64 hex digits"
                raise StartupError(f"{where}: a key must be {rule}")
            digest = bytes.fromhex(match[1]) if (match := _DIGEST.fullmatch(key)) else _digest(key)
            if by_digest.setdefault(digest, tenant) is not tenant:
                raise StartupError(f"{where}: one of its keys is an earlier tenant's too")
    return Keys(by_digest, by_name)


def _read_tenant(where: str, name: str, table: Any) -> Tenant:
    if not _TENANT_NAME.fullmatch(name):
        raise StartupError(f"{where}: its name must be up to 63 ASCII letters, digits and _.-")
    if (
        not isinstance(table, dict)
        or not isinstance(table.get("keys"), list)
        or table.keys() - {"keys", "models", *_QUOTAS}
    ):
        raise StartupError(
            f"{where}: it must have a list `keys`, and may have only models, {', '.join(_QUOTAS)} besides"
        )
    quotas = {quota: table[quota] for quota in _QUOTAS if quota in table}
    for quota, value in quotas.items():
        if type(value) is not int or not 1 <= value <= 10**15:
            raise StartupError(f"{where}: {quota} must be a whole number from 1 up; leave it out for no limit")
    models = table.get("models", [])
    if not isinstance(models, list) or not all(isinstance(model, str) for model in models):
        raise StartupError(f"{where}: models must be a list of names; leave it out to allow all")
    return Tenant(name, **quotas, models=frozenset(models) if "models" in table else None)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
