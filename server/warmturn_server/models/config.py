"""Typed access to config.json."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.files import Json

_USUAL_WINDOW = 4096
_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}  # by their older names
_SHARED_WITH_TEXT_MODEL = ("tie_word_embeddings", "quantization_config", "compression_config")


@dataclass(frozen=True)
class Config:
    """The values of config.json, with errors that name the key. A null counts as absent, as in transformers."""

    values: Json
    file: str = "config.json"  # as errors name it

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def with_defaults(self, defaults: Mapping[str, object]) -> "Config":
        """Returns a copy in which absent keys have these values."""
        return Config({**self.values, **{key: self.get(key, value) for key, value in defaults.items()}}, self.file)

    def get(self, key: str, default: object = None) -> object:
        """Returns a value of any type."""
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a positive number. Without a default, the key is required."""
        value = self.get(key, default)
        if value is None:
            raise StartupError(f"{self.file} has no {key}")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise StartupError(f"{self.file}: {key} must be a positive number, not {quoted(value)}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a positive whole number."""
        value = self.number(key, default)
        if value != int(value):
            raise StartupError(f"{self.file}: {key} must be a whole number, not {value}")
        return int(value)

    def flag(self, key: str) -> bool | None:
        """Returns a boolean, or None if the key is absent."""
        value = self.get(key)
        if value is not None and not isinstance(value, bool):
            raise StartupError(f"{self.file}: {key} must be true or false, not {quoted(value)}")
        return value

    def require(self, key: str, *supported: object) -> None:
        """Raises unless the key is absent or has one of the `supported` values."""
        if (value := self.get(key, supported[0])) not in supported:
            raise StartupError(f"{self.file}: {key} {quoted(value)} is not supported, only {supported[0]}")

    def layers_of_type(self, wanted: str, others: str) -> list[int]:
        """Returns the layers whose `layer_types` entry is `wanted`. Only `others` may occur besides."""
        types, count = self.get("layer_types"), self.count("num_hidden_layers")
        if not isinstance(types, list) or len(types) != count:
            raise StartupError(f"{self.file}: layer_types must list {count} layers, not {quoted(types)}")
        types = [_LAYER_TYPES.get(str(kind), kind) for kind in types]
        if unknown := [kind for kind in types if kind not in (wanted, others)]:
            raise StartupError(
                f"{self.file}: layer type {quoted(unknown[0])} is not supported ({wanted}, {others} are)"
            )
        return [index for index, kind in enumerate(types) if kind == wanted]

    def sliding_windows(self, usual_layers: Iterable[int]) -> dict[int, int]:
        """Returns the window of each layer that has one. Only here does transformers tell null from absent."""
        if self.values.get("sliding_window", _USUAL_WINDOW) is None:
            return {}
        layers = self.layers_of_type("sliding_attention", "full_attention") if "layer_types" in self else usual_layers
        # The kernels take a 32-bit number.
        return dict.fromkeys(layers, min(self.count("sliding_window", _USUAL_WINDOW), 1 << 30))

    def count_or_zero(self, key: str, default: int = 0) -> int:
        """Returns a whole number that may be zero."""
        return 0 if self.get(key, default) == 0 else self.count(key, default)

    def numbers(self, key: str, length: int | None = None) -> list[float]:
        """Returns a list of numbers that are not negative. Without a `length`, it may be absent."""
        values = self.get(key, [])
        is_valid = isinstance(values, list) and all(type(x) in (int, float) and 0 <= x < math.inf for x in values)
        if not isinstance(values, list) or not is_valid or length not in (None, len(values)):
            raise StartupError(f"{self.file}: {key} must be a list of {length or 'some'} numbers, not {quoted(values)}")
        return values

    def strings(self, key: str) -> list[str]:
        """Returns a list of strings, which is empty if the key is absent."""
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise StartupError(f"{self.file}: {key} must be a list of strings, not {quoted(values)}")
        return values

    def text_model(self) -> "Config":
        """Returns the language model's settings, also from a model that wraps it with vision or audio."""
        if "text_config" not in self:
            return self
        shared = {key: self.get(key) for key in _SHARED_WITH_TEXT_MODEL if key in self}
        return Config({"model_type": self.get("model_type"), **self.section("text_config").values, **shared}, self.file)

    def with_text_settings(self, changes: Mapping[str, object]) -> "Config":
        """Returns a copy in which the language model has these settings."""
        inner = {"text_config": {**self.section("text_config").values, **changes}} if "text_config" in self else changes
        return Config({**self.values, **inner}, self.file)

    def under(self, prefix: str) -> "Config":
        """Returns the values whose keys start with a prefix, without it."""
        return Config({k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}, self.file)

    def section(self, key: str) -> "Config":
        """Returns a nested object."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise StartupError(f"{self.file}: {key} must be an object, not {quoted(value)}")
        return Config(value, self.file)
