"""Reads a model's own generation settings. Each key that would change an answer is honoured, or refused by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmturn_server.errors import RequestError, StartupError, quoted
from warmturn_server.generation.settings import Settings, range_problem
from warmturn_server.models.files import GENAI_CONFIG, Json, read_json, read_section
from warmturn_server.text import json_text

_USUAL_MAX_TOKENS = 1024
_NUMBERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")},
    "repetition_penalty": "repeat_penalty",
    "max_new_tokens": "max_tokens",
}
# The keys of transformers that this server has no way to honour, each with the number that turns it off.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("top_h", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("force_words_ids", "constraints", "sequence_bias")),
}


@dataclass(frozen=True)
class ModelDefaults:
    """What a model's makers say about generating with it."""

    settings: Settings
    suppressed_token_ids: tuple[int, ...]  # never sampled
    limits_replies: bool  # `settings.max_tokens` is the model's own

    @classmethod
    def read(cls, folder: Path, num_token_ids: int) -> "ModelDefaults":
        """Reads a model's folder. A model that says nothing about sampling is greedy, as in transformers."""
        path, config = _find(folder)
        for key, off in _UNSUPPORTED.items():
            if config.get(key) not in (None, off, [], {}):
                raise _unsupported(path, key, config[key])
        settings = Settings(**_sampling(path, config), stop=_stop_strings(path, config))
        suppressed = tuple(token_id for token_id in _suppressed(path, config) if token_id < num_token_ids)
        return cls(settings, suppressed, config.get("max_new_tokens") is not None)


def read_overrides(text: str) -> Settings:
    """Reads the value of `--default-sampling`, whose keys are those of generation_config.json or of a request."""
    names = _NUMBERS | {name: name for name in _NUMBERS.values()}
    try:
        given = json_text.read_object("--default-sampling", text)
    except RequestError as error:
        raise StartupError(str(error)) from None
    for key, value in given.items():
        if problem := range_problem(names[key], value) if key in names else f"is not one of {', '.join(names)}":
            raise StartupError(f"--default-sampling: {quoted(key)} {problem}")
    return Settings(**{names[key]: _typed(names[key], value) for key, value in given.items()})


def _typed(name: str, value: float) -> Any:
    return int(value) if name in ("top_k", "max_tokens") else value


def _find(folder: Path) -> tuple[Path, Json]:
    if (path := folder / "generation_config.json").exists():
        return path, read_json(path)
    if (path := folder / GENAI_CONFIG).exists():  # onnxruntime-genai moves the same keys
        return path, read_section(path, "search")
    return (path := folder / "config.json"), read_json(path, optional=True)  # where older checkpoints have them


def _sampling(path: Path, config: Json) -> dict[str, Any]:
    if not isinstance(config.get("do_sample"), bool | None):
        raise StartupError(f"{path}: do_sample must be true or false, not {quoted(config['do_sample'])}")
    values: dict[str, Any] = {"temperature": 1.0 if config.get("do_sample") else 0.0, "max_tokens": _USUAL_MAX_TOKENS}
    for key, name in _NUMBERS.items():
        if (value := config.get(key)) is not None and (key, value) != ("top_k", -1):  # vLLM's spelling of "off"
            if problem := range_problem(name, value):
                raise StartupError(f"{path}: {key} {problem}")
            values[name] = _typed(name, value)
    if config.get("do_sample") is False:
        values["temperature"] = 0.0
    return values


def _stop_strings(path: Path, config: Json) -> tuple[str, ...] | None:
    given = config.get("stop_strings") or []
    stops = given if isinstance(given, list) else [given]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise StartupError(f"{path}: stop_strings must be a text or a list of texts, not {quoted(given)}")
    return tuple(stops) or None


def _suppressed(path: Path, config: Json) -> list[int]:
    """Returns `suppress_tokens`, and `bad_words_ids` if each of those is one token."""
    tokens, words = config.get("suppress_tokens") or [], config.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(isinstance(word, list) and len(word) == 1 for word in words):
        raise _unsupported(path, "bad_words_ids", words)
    # As in transformers, a reply can still end.
    ends = own if isinstance(own := config.get("eos_token_id"), list) else [own]
    banned = [word[0] for word in words if word[0] not in ends]
    for key, token_ids in (("suppress_tokens", tokens), ("bad_words_ids", banned)):
        if not isinstance(token_ids, list) or not all(type(item) is int and item >= 0 for item in token_ids):
            raise StartupError(f"{path}: {key} must list token ids, not {quoted(config[key])}")
    return [*tokens, *banned]


def _unsupported(path: Path, key: str, value: object) -> StartupError:
    return StartupError(
        f"{path}: {key} is {quoted(value)}, which changes the model's answers in a way that this server does not "
        "support: to do without it, serve a copy of the folder with that key removed"
    )
