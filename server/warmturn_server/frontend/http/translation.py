"""What every dialect needs in order to turn its request into the server's messages and settings."""

import base64
import re
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches

from warmturn_server.errors import quoted
from warmturn_server.frontend.http.errors import HttpError, bad_value, unsupported
from warmturn_server.frontend.http.fields import FieldReader
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.limits import MAX_ID_LENGTH, check_count
from warmturn_server.generation.settings import Settings
from warmturn_server.models.files import Json
from warmturn_server.text import json_text
from warmturn_server.text.messages import RAW_KEY, Image, ToolCall
from warmturn_server.text.tools.detection import EFFORTS

UNTIL_THE_CONTEXT_IS_FULL = (1 << 31) - 1
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]")
_DATA_URL = re.compile(r"\s{0,8}data:[^,]{0,256};base64,", re.IGNORECASE)
_FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")
_MOST_TEMPLATE_OPTIONS = 256
_THINKING_SWITCHES = "enable_thinking", "thinking"


def defaults_for_replies(model: ChatModel) -> Settings:
    """Returns the defaults in which the HTTP dialects differ from the gRPC API."""
    max_tokens = None if model.limits_replies else UNTIL_THE_CONTEXT_IS_FULL
    return Settings(max_tokens=max_tokens, separate_reasoning=True if model.reasoning else None)


def image_in_base64(text: str, path: str) -> Image:
    """Reads an image's file. Line breaks, missing padding and the alphabet for URLs are all taken."""
    try:
        plain = text.encode("ascii").translate(_FROM_URL_ALPHABET, b" \t\r\n=")
        return Image(data=base64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True), place=path)
    except ValueError as error:
        raise bad_value(path, f"is not valid base64: {error!s:.100}") from None


def image_at(url: object, path: str) -> Image:
    """Reads an image from a data URL. The server fetches no other, since a caller could aim that anywhere."""
    if not (isinstance(url, str) and (start := _DATA_URL.match(url))):
        problem = "this server fetches no URL and reads no file: send the image's bytes, as data:image/png;base64,..."
        raise bad_value(path, f"must be a data URL, since {problem}")
    return image_in_base64(url[start.end() :], path)


def data_url(image: Image) -> str:
    """Returns an image that has its file as a URL."""
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def earlier_call(name: str, arguments: object, call_id: str, namespace: str = "") -> ToolCall:
    """Returns a call from a history, whatever a model once wrote as its name and arguments."""
    full_name = _NOT_IN_A_NAME.sub("_", qualified(namespace, name)[:MAX_ID_LENGTH]) or "unknown"
    text = arguments if isinstance(arguments, str) else json_text.write(arguments)
    call = ToolCall(full_name, text, call_id, namespace if full_name == qualified(namespace, name) else "")
    with suppress(ValueError):
        if isinstance(json_text.parse(text or "{}"), dict):
            return call
    return replace(call, arguments=json_text.write({RAW_KEY: text}), is_malformed=True)


def earlier_custom_call(name: str, text: str, call_id: str, namespace: str = "") -> ToolCall:
    """Returns a call of a custom tool from a history."""
    return replace(earlier_call(name, {RAW_KEY: text}, call_id, namespace), is_custom=True)


def written_arguments(call: ToolCall) -> str:
    """Returns a call's arguments as its caller knows them: the input of a custom tool, or what was once written."""
    is_raw = call.is_custom or call.is_malformed
    return str(json_text.parse(call.arguments or "{}").get(RAW_KEY, "")) if is_raw else call.arguments


def qualified(namespace: str, name: str) -> str:
    """Returns the name under which a model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


def effort_options(model: ChatModel, reader: FieldReader, field: str, effort: str | None) -> Json:
    """Returns the template options that ask for an effort: the nearest level that it has, or else on or off."""
    if effort is None or (effort == "none" and not model.reasoning):
        return {}
    if effort not in EFFORTS:
        raise unsupported(field, effort)
    levels = [level for level in model.effort_levels if (level == "none") == (effort == "none")]
    if levels:  # of two that are as near, the higher
        wanted = EFFORTS.index(effort)
        return {"reasoning_effort": min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - wanted))}
    if "enable_thinking" in model.option_names:
        return {"enable_thinking": effort != "none"}
    if effort == "none" and model.always_reasons:
        raise HttpError(400, "unsupported_value", f"{field} turns reasoning off, and this model always reasons", field)
    reader.ignore(field)
    return {}


def template_options(model: ChatModel, reader: FieldReader, given: Json) -> Json:
    """Returns those of `chat_template_kwargs` that the template reads. The others could change no prompt."""
    check_count("chat_template_kwargs", len(given), "entries", _MOST_TEMPLATE_OPTIONS)
    options: Json = {}
    for name, value in given.items():
        field = f"chat_template_kwargs.{name[:64]}"
        if name in model.option_names:
            options[name] = value
        elif name in _THINKING_SWITCHES:
            options = effort_options(model, reader, field, "medium" if value else "none") | options
        elif meant := get_close_matches(name[:64], model.option_names, 1, 0.86):
            raise bad_value("chat_template_kwargs", f"has {quoted(name)}, which the template spells {meant[0]}")
        else:
            reader.ignore(field)
    return options
