"""Reads a model folder's special tokens and chat template."""

from dataclasses import dataclass, field
from pathlib import Path

from warmturn_server.errors import StartupError, quoted
from warmturn_server.models.files import (
    GENAI_CONFIG,
    PROCESSOR_TEMPLATE_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    Json,
    read_json,
    read_section,
    read_text,
)


@dataclass(frozen=True)
class TextConfig:
    """What a model's configuration files say about its text."""

    special_tokens: dict[str, str]  # such as bos_token, which templates read
    chat_template: str | None
    end_token_ids: frozenset[int]
    tool_template: str | None = None  # replaces the chat template where there are tools
    response_template: Json = field(default_factory=dict)  # describes how replies are written

    @classmethod
    def read(cls, folder: Path, template_file: Path | None = None) -> "TextConfig":
        """Reads the folder's files. `template_file` replaces its own template."""
        config = read_json(folder / "tokenizer_config.json", optional=True)
        special_tokens = {}
        for source in (read_json(folder / "special_tokens_map.json", optional=True), config):
            for name, token in source.items():
                text = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(text, str):
                    special_tokens[name] = text
        if template_file or (folder / TEMPLATE_FILE).exists():
            template: str | None = _read_template(template_file or folder / TEMPLATE_FILE)
        else:
            template = _default_template(config.get("chat_template"))
        if not template and (folder / PROCESSOR_TEMPLATE_FILE).exists():  # where a model with vision may keep it
            template = _read_template(folder / PROCESSOR_TEMPLATE_FILE)
        end_ids = _end_ids(folder / GENAI_CONFIG, read_section(folder / GENAI_CONFIG, "model"))
        end_ids |= _end_ids(folder / "config.json", read_section(folder / "config.json", "text_config"))
        for path in (folder / "config.json", folder / "generation_config.json"):
            end_ids |= _end_ids(path, read_json(path, optional=True))
        named = _named_templates(config.get("chat_template"))
        tool_template = named.get("tool_use") if named.get("default") == template else None
        if not template_file and (folder / TOOL_TEMPLATE_FILE).exists():
            tool_template = _read_template(folder / TOOL_TEMPLATE_FILE)
        responses = own if isinstance(own := config.get("response_template"), dict) else {}
        return cls(
            special_tokens, template, end_ids, tool_template if isinstance(tool_template, str) else None, responses
        )


def _read_template(path: Path) -> str:
    """Reads a Jinja file, or a JSON one such as another model's tokenizer_config.json."""
    is_json = path.suffix.lower() == ".json"
    source = _default_template(read_json(path).get("chat_template")) if is_json else read_text(path)
    if not source or "{{" not in source:  # every conversation would be the same prompt
        raise StartupError(f"{path} holds no Jinja chat template")
    return source


def _named_templates(entry: object) -> Json:
    if isinstance(entry, list):
        return {str(item.get("name")): item.get("template") for item in entry if isinstance(item, dict)}
    return entry if isinstance(entry, dict) else {}


def _default_template(entry: object) -> str | None:
    if isinstance(entry, list | dict):
        entry = _named_templates(entry)
        if "default" not in entry:
            raise StartupError(
                f"tokenizer_config.json has chat templates {quoted(list(entry))}, but none named default"
            )
        entry = entry["default"]
    if entry is not None and not isinstance(entry, str):
        raise StartupError("tokenizer_config.json: chat_template must be a string or a list of named templates")
    return entry or None


def _end_ids(path: Path, config: Json) -> frozenset[int]:
    entry = config.get("eos_token_id")
    ids = [] if entry is None else entry if isinstance(entry, list) else [entry]
    if not all(type(token_id) is int for token_id in ids):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them, not {quoted(entry)}")
    return frozenset(ids)
