"""The one rule for a request's fields: what changes no answer is ignored, and the rest is honoured or refused by name.

Clients add annotations with every release. So a field that nobody is known to act on is ignored too, and named in a
header of the response, unless it looks like a misspelling.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from warmturn_server.errors import quoted
from warmturn_server.frontend.http.errors import HttpError, bad_value, unsupported
from warmturn_server.generation.limits import check_count
from warmturn_server.models.files import Json

Value = TypeVar("Value")

IGNORED_HEADER = "x-ignored-fields"

# These change no answer, and are ignored by the routes that do not report them back.
_ANNOTATIONS = {
    *("include_obfuscation", "metadata", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
    *("cache_control", "inference_geo", "speed"),  # Anthropic's
    *("keep_alive", "id_slot", "timings_per_token", "guided_decoding_backend", "request_id", "session_id"),
}
# The fields of any dialect or server that change an answer, with the values that leave them unused. A route that does
# not read one refuses every other value.
_EMPTY: Sequence[object] = ("", [], {}, False)
_ACTIVE: dict[str, Sequence[object]] = {
    **dict.fromkeys(("web_search_options", "moderation"), ()),  # an empty object turns these on
    **dict.fromkeys(("audio", "prompt", "messages", "input", "system", "instructions", "suffix", "echo"), _EMPTY),
    **dict.fromkeys(("tools", "functions", "mcp_servers", "container", "documents", "chat_template"), _EMPTY),
    **dict.fromkeys(("response_format", "text", "format", "output_format", "json_schema", "grammar"), _EMPTY),
    **dict.fromkeys(("previous_response_id", "conversation", "background", "context_management"), _EMPTY),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_effort", "enable_thinking", "chat_template_kwargs"), _EMPTY),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "logprob_token_ids", "return_token_ids"), _EMPTY),
    **dict.fromkeys(("logit_bias", "presence_penalty", "frequency_penalty", "min_p", "min_tokens"), _EMPTY),
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors", "include_stop_str_in_output"), _EMPTY),
    **dict.fromkeys(("use_beam_search", "no_repeat_ngram_size", "prompt_embeds", "return_tokens_as_token_ids"), _EMPTY),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "samplers", "lora"), _EMPTY),
    **dict.fromkeys(("options", "top_a", "guided_whitespace_pattern", "structural_tag", "ignore_eos"), _EMPTY),
    **dict.fromkeys(("input_type", "task", "instruction", "max_tokens_per_doc", "rank_fields"), _EMPTY),
    **dict.fromkeys(("continue_final_message", "stop_token_ids", "structured_outputs", "cache_salt"), _EMPTY),
    **dict.fromkeys(("n", "best_of", "typical_p", "tfs_z", "length_penalty", "repetition_penalty", "top_p"), (1,)),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget", "top_n_sigma", "seed"), (-1,)),
    **dict.fromkeys(("temperature", "top_k", "prompt_logprobs", "truncate_prompt_tokens", "reasoning.budget"), ()),
    **dict.fromkeys(("reasoning.max_tokens", "structured_outputs.structural_tag"), ()),
    **dict.fromkeys(("include_reasoning", "parallel_tool_calls"), (True,)),
    "structured_outputs.whitespace_pattern": _EMPTY,
    **dict.fromkeys(("output_config.task_budget", "thread", "compaction"), _EMPTY),
    "resumption": ({"type": "disabled"},),
    "reasoning.exclude": _EMPTY,
    "modalities": (["text"], []),
    "tool_choice": ("none", "auto", ""),
    "function_call": ("none", "", {}),
    "reasoning_format": ("auto", "deepseek"),
    "reasoning.mode": ("standard",),
    "reasoning.context": ("auto",),
}
# Each dialect has its own name for these.
_SYNONYMS = (
    ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "num_predict"),
    ("stop", "stop_sequences"),
)
_LIKENESS = 0.86  # one wrong letter in eight
_MOST_UNKNOWN, _MOST_NAMED, _LONGEST_NAME = 256, 32, 64
_PROBLEM = re.compile(r"(?P<problem>.*?)(?: - at (?:`key` in )?`\$(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


class FieldReader:
    """Reads one request's fields, and remembers which of them it has ignored."""

    def __init__(self) -> None:
        self._ignored: dict[str, None] = {}

    @property
    def headers(self) -> dict[str, str]:
        """The response's header that names the ignored fields, if there are any."""
        return {IGNORED_HEADER: ", ".join(self._ignored)} if self._ignored else {}

    def ignore(self, param: str) -> None:
        """Notes that a part of the request has no effect."""
        if len(self._ignored) < _MOST_NAMED:
            self._ignored[quote(param[:_LONGEST_NAME], safe="[]", errors="replace")] = None

    def read(self, body: Json, kind: type[Value], path: str = "") -> Value:
        """Returns the fields of a request, or of its object at `path`. Null is unset."""
        known: Collection[str] = getattr(kind, "__struct_fields__", ())
        check_count(path or "the body", len(body) - len(known), "unknown fields", _MOST_UNKNOWN)
        for name, value in body.items():
            param = f"{path}.{name}" if path else name
            if name in known or param in _ANNOTATIONS or value is None or value in _ACTIVE.get(param, _EMPTY[:3]):
                continue
            if meant := _name_here(name, known, may_be_misspelled=param not in _ACTIVE):
                message = f"{quoted(param)} is not a parameter here: write {meant}"
            elif param not in _ACTIVE:
                self.ignore(param)
                continue
            elif path and _ACTIVE[param]:
                raise unsupported(param, value)
            else:
                message = f"this server does not support the parameter {quoted(param)} here"
            raise HttpError(400, "unsupported_parameter", message, param[:128])
        return convert({name: body[name] for name in known if body.get(name) is not None}, kind, path)


def _name_here(name: str, known: Collection[str], *, may_be_misspelled: bool) -> str | None:
    """Returns the known field that `name` stands for in another dialect, or that it nearly spells."""

    def letters(text: str) -> str:
        return re.sub(r"[_-]", "", text[:_LONGEST_NAME].lower())

    if synonyms := next((names for names in _SYNONYMS if letters(name) in map(letters, names)), None):
        return next((own for own in synonyms if own in known), None)
    if not may_be_misspelled:
        return None
    by_letters = {letters(own): own for own in known}
    # A swap of two neighbours counts as two wrong letters, which is too many for a short name.
    swapped = [own for own in by_letters if sorted(own) == sorted(letters(name))]
    alike = get_close_matches(letters(name), by_letters, 1, _LIKENESS) or get_close_matches(letters(name), swapped, 1)
    return by_letters[alike[0]] if alike else None


def read_query(query: Mapping[str, str], kind: type[Value]) -> Value:
    """Returns the parameters of a URL's query. Others than `kind`'s only ask for details, and are ignored."""
    return convert(dict(query), kind, is_text=True)


def convert(value: object, kind: type[Value], path: str = "", *, is_text: bool = False) -> Value:
    """Checks the types in parsed JSON, or raises an error that names the field. `path` is where `value` is."""
    try:
        return msgspec.convert(value, kind, str_keys=True, strict=not is_text)
    except msgspec.ValidationError as error:
        found = _PROBLEM.fullmatch(str(error))
        assert found is not None
        param = path + (found["path"] or "")
        if missing := _MISSING.fullmatch(found["problem"]):
            param = f"{param}.{missing[1]}".removeprefix(".")
            raise HttpError(400, "missing_required_parameter", f"{param} is required", param) from None
        param = param.removeprefix(".")
        code = "invalid_type" if ", got `" in found["problem"] else "invalid_value"
        raise HttpError(400, code, f"{param} is invalid: {found['problem']:.200}", param) from None


def read_texts(given: str | list[Any], field: str, maximum: int) -> Sequence[str | list[int]]:
    """Reads a field that is a text, a list of token ids, or a list of either."""
    if not given:
        raise bad_value(field, "is empty")
    if isinstance(given, str) or isinstance(given[0], int):
        return [given if isinstance(given, str) else convert(given, list[int], field)]
    check_count(field, len(given), "entries", maximum)
    return convert(given, list[str] if isinstance(given[0], str) else list[list[int]], field)
