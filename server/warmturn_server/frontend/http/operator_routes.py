"""The routes that operators and tools expect beside the dialects, as vLLM and llama-server have them."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

import msgspec
from msgspec import Struct

from warmturn_server.frontend.http.errors import bad_value
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import chat_completions
from warmturn_server.models.files import Json
from warmturn_server.util.workers import off_loop_if_large

_VERSION = version("warmturn")


class _Text(Struct, kw_only=True):
    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool = True
    # llama-server's
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True


class _Tokens(Struct):
    tokens: list[int]
    model: str = ""


async def send_version(http: Exchange) -> None:
    """Sends the server's version."""
    await http.send_json({"version": _VERSION})


async def tokenize(http: Exchange) -> None:
    """Sends the tokens of a text, in which control tokens are tokens, or of a chat's prompt."""

    def read(body: Json) -> chat_completions.Chat | _Text:
        return (
            chat_completions.read(http, {"model": "", **body}) if "messages" in body else http.fields.read(body, _Text)
        )

    request, generator = await http.read(read), http.generator
    tokenizer = generator.model.tokenizer
    if isinstance(request, _Text):
        if (text := request.content if request.prompt is None else request.prompt) is None:
            raise bad_value("prompt", "or messages must be given")
        has_start = request.add_special if request.prompt is None else request.add_special_tokens
        pieces = (
            await off_loop_if_large(len(text), tokenizer.split_marked_up, text) if request.parse_special else [text]
        )
        parts = generator.encode(pieces)
    else:
        has_start = bool(request.fields.add_special_tokens)
        parts = generator.token_ids(await request.conversation(generator), for_reply=request.opens_reply)
    runs, count = [msgspec.json.encode(start := tokenizer.start_ids * has_start)[1:-1]], len(start)
    async for part in parts:
        runs.append(msgspec.json.encode(part)[1:-1])
        count += len(part)
        http.hold(len(runs[-1]))

    def body() -> Iterator[bytes]:
        yield b'{"count":%d,"max_model_len":%d,"tokens":[' % (count, generator.max_length)
        yield from (b"," * bool(index) + run for index, run in enumerate(filter(None, runs)))
        yield b"]}"

    await http.send_json_in_parts(body())


async def detokenize(http: Exchange) -> None:
    """Sends the text of tokens, under vLLM's name for it and llama-server's."""
    request = await http.read(partial(http.fields.read, kind=_Tokens))
    text = await http.generator.decode(request.tokens, include_special=True)
    await http.send_json({"prompt": text, "content": text}, 2 * len(text))


ENDPOINTS = [
    Endpoint("GET", "/version", "GetVersion", send_version, is_quota_exempt=True),
    Endpoint("POST", "/tokenize", "TokenizeText", tokenize),
    Endpoint("POST", "/detokenize", "DetokenizeText", detokenize, field_names={"token_ids": "tokens"}),
]
