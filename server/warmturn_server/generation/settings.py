"""Generation settings: a turn's override its session's, which override the model's."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any

from warmturn_server.engine.sampling import SamplingParams
from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.limits import Limits, check_count
from warmturn_server.runtime.batch import MAX_TOP_LOGPROBS
from warmturn_server.text import json_text

TOOL_MODES = ("auto", "none", "required")
_CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_Rule = tuple[Callable[[float], bool], str]
_NOT_NEGATIVE: _Rule = (lambda value: value >= 0, "0 or more")
_COUNT: _Rule = (lambda value: 0 <= value < 1 << 31, "0 or more, within 31 bits")
_PENALTY: _Rule = (lambda value: -2 <= value <= 2, "from -2 to 2")
_RULES: dict[str, _Rule] = {
    "temperature": _NOT_NEGATIVE,
    "top_k": _COUNT,
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "max_tokens": (lambda value: 1 <= value < 1 << 31, "1 or more, within 31 bits"),
    "repeat_penalty": (lambda value: value > 0, "above 0"),
    "repeat_window": _COUNT,
    "min_tokens": _COUNT,
    "priority": (lambda value: -(1 << 63) <= value < 1 << 63, "within 64 bits"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "seed": (lambda value: 0 <= value < 1 << 64, "0 or more, within 64 bits"),
    "top_logprobs": (lambda value: 0 <= value <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
}


class ContextPolicy(StrEnum):
    """What to do with a conversation that outgrows the context."""

    REFUSE = "refuse"
    DROP_OLDEST = "drop_oldest"


@dataclass(frozen=True, slots=True)
class Settings:
    """The API's generation settings. None is unset. Stores hold these field names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] | None = None
    repeat_penalty: float | None = None
    repeat_window: int | None = None
    token_bias: Mapping[int, float] | None = None
    ignore_eos: bool | None = None
    json_schema: str | None = None
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    top_logprobs: int | None = None
    tool_choice: str | None = None
    separate_reasoning: bool | None = None
    template_options: str | None = None
    context_policy: ContextPolicy | None = None
    strict_schema: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    single_tool_call: bool | None = None
    omit_cut_tool_call: bool | None = None
    grammar: str | None = None
    min_tokens: int | None = None
    stop_token_ids: tuple[int, ...] | None = None
    keep_special_tokens: bool | None = None
    priority: int | None = None
    prediction: str | None = None

    @property
    def constraint(self) -> str | None:
        """The name of the setting that the reply must match."""
        return next((name for name in _CONSTRAINTS if getattr(self, name)), None)

    @property
    def options(self) -> dict[str, Any]:
        """The template options, parsed."""
        return json_text.read_object("settings.template_options", self.template_options or "{}")

    @property
    def weight(self) -> int:
        """Estimates the work of checking them, in characters of plain text."""
        texts = (self.json_schema, self.regex, self.grammar, self.template_options, *(self.choices or ()))
        return sum(map(len, filter(None, texts))) + len(texts)

    def given(self) -> dict[str, Any]:
        """Returns the settings that are set, by name."""
        return {name: value for name in SETTING_NAMES if (value := getattr(self, name)) is not None}

    def overridden_by(self, other: "Settings", names: Iterable[str] | None = None) -> "Settings":
        """Takes from `other` the fields that are set or, given `names`, those whether set or not."""
        taken = other.given() if names is None else {name: getattr(other, name) for name in names}
        replaces_constraint = any(taken.get(name) is not None for name in _CONSTRAINTS)
        return replace(self, **(dict.fromkeys(_CONSTRAINTS if replaces_constraint else ()) | taken))

    def sampling(self) -> SamplingParams:
        """Returns the sampler's parameters, with a random seed if none is set."""
        chosen = {name: value for name, value in self.given().items() if name in SamplingParams.__dataclass_fields__}
        # 53 bits survive a trip through a JavaScript number.
        chosen.setdefault("seed", secrets.randbits(53))
        return SamplingParams(**chosen)

    def validate(self, limits: Limits, num_token_ids: int) -> None:
        """Raises for a setting that is out of range or over a limit."""
        for name, value in self.given().items():
            if problem := range_problem(name, value):
                raise invalid(f"settings.{name}", problem)
        if len(constraints := [name for name in _CONSTRAINTS if getattr(self, name)]) > 1:
            raise invalid(f"settings.{constraints[0]}", f"and {constraints[1]} are both set: give one of them")
        for name in (*_CONSTRAINTS, "template_options"):
            value = getattr(self, name) or ""
            size = len((value if isinstance(value, str) else " ".join(value)).encode())
            check_count(f"settings.{name}", size, "bytes", limits.max_grammar_size, "--max-grammar-size")
        stops, biases = self.stop or (), self.token_bias or {}
        check_list_lengths(limits, len(stops), len(biases), len(self.choices or ()))
        for index, stop in enumerate(stops):
            if not stop:
                raise invalid(f"settings.stop[{index}]", "is empty")
            check_count(f"settings.stop[{index}]", len(stop), "characters", limits.max_stop_length, "--max-stop-length")
        stop_ids = self.stop_token_ids or ()
        check_count("settings.stop_token_ids", len(stop_ids), "entries", limits.max_stop_strings, "--max-stop-strings")
        for name, token_ids in (("token_bias", biases), ("stop_token_ids", stop_ids)):
            if wrong := [token_id for token_id in token_ids if not 0 <= token_id < num_token_ids]:
                raise invalid(f"settings.{name}", f"names token {wrong[0]}, but ids run from 0 to {num_token_ids - 1}")
        for token_id, bias in biases.items():
            if not math.isfinite(bias):
                raise invalid("settings.token_bias", f"must be finite, not {bias} for token {token_id}")


SETTING_NAMES = tuple(field.name for field in fields(Settings))


def check_list_lengths(limits: Limits, num_stops: int, num_biases: int, num_choices: int) -> None:
    """Raises if a list in the settings is too long. A frontend calls it before it copies the lists."""
    check_count("settings.stop", num_stops, "strings", limits.max_stop_strings, "--max-stop-strings")
    check_count("settings.token_bias", num_biases, "entries", limits.max_bias_entries, "--max-bias-entries")
    check_count("settings.choices", num_choices, "entries", limits.max_grammar_size, "--max-grammar-size")


def range_problem(name: str, value: Any) -> str | None:
    """Returns what is wrong with a number for a setting, if anything."""
    if name not in _RULES:
        return None
    holds, wanted = _RULES[name]
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return None if is_number and holds(value) else f"must be a finite number, {wanted}, not {quoted(value)}"
