"""Typed access to config.json."""

import math
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted
from warmturn_server.model_files import Json


@dataclass(frozen=True)
class Config:
    """A null value counts as absent, as it does for transformers."""

    values: Json

    def get(self, key: str, default: object = None) -> object:
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if value is None:
            raise StartupError(f"config.json has no {key}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise StartupError(f"config.json: {key} must be a positive number, not {quoted(value)}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if value != int(value):
            raise StartupError(f"config.json: {key} must be a whole number, not {value}")
        return int(value)

    def flag(self, key: str) -> bool | None:
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            raise StartupError(f"config.json: {key} must be true or false, not {quoted(value)}")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise StartupError(f"config.json: {key} must be an object, not {quoted(value)}")
        return Config(value)
