"""/v1/responses/compact and /v1/responses/input_tokens, which read a history and store nothing."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from warmturn_server.frontend.http import translation
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.exchange import Endpoint, Exchange
from warmturn_server.frontend.http.openai import items, responses
from warmturn_server.frontend.http.openai.response_builder import usage_of
from warmturn_server.frontend.http.openai.response_request import read_request
from warmturn_server.generation.events import Event, Token
from warmturn_server.generation.settings import ContextPolicy, Settings
from warmturn_server.sessions.session import new_message_info
from warmturn_server.text.messages import Message, Role

_REQUEST = (
    "Stop here, and write a summary from which this conversation can go on without its earlier replies and tool "
    "results. Give the goal, what has been done and found, the decisions and names that still matter, and what is "
    "left to do. Write only the summary."
)
_LONGEST_SUMMARY = 4096  # in tokens, and at most an eighth of the context


async def count_tokens(http: Exchange) -> None:
    """Counts the tokens of the prompt that a response would have."""
    request = await http.read(partial(read_request, http, needs_model=False))
    session, turn = await responses.context_of(http, request)
    conversation, generator = await http.backend.sessions.turns.conversation(session, turn), http.generator
    if (settings := session.setup.settings.overridden_by(turn.settings)).context_policy is ContextPolicy.DROP_OLDEST:
        count = len((await generator.prompt(conversation, settings)).token_ids)
    else:
        count = sum([len(part) async for part in generator.token_ids(conversation)])
    await http.send_json({"object": "response.input_tokens", "input_tokens": count})


async def compact(http: Exchange) -> None:
    """Has the model summarize a history. The result is its system messages, its latest questions and the summary."""
    request, backend = await http.read(partial(read_request, http)), http.backend
    session, turn = await responses.context_of(http, request)
    own = Settings(
        max_tokens=turn.settings.max_tokens or min(_LONGEST_SUMMARY, http.generator.max_length // 8 + 1),
        min_tokens=1,
        tool_choice="none",  # the tools stay in the prompt, so that it is warm
        context_policy=ContextPolicy.DROP_OLDEST,
    )
    settings = translation.defaults_for_replies(http.generator.model).overridden_by(turn.settings).overridden_by(own)
    turn = replace(turn, messages=(*turn.messages, Message(Role.USER, _REQUEST)), settings=settings)
    history = (await backend.sessions.turns.conversation(session, replace(turn, instructions=""))).messages[:-1]
    texts = list[str]()

    async def keep(event: Event) -> None:
        texts.append(event.text if isinstance(event, Token) else "")

    finish = await backend.sessions.turns.generate_unstored(session, turn, keep)
    if not (summary := "".join(texts).strip()):
        raise HttpError(400, "empty_summary", "the model wrote no summary: allow more max_output_tokens, or try again")
    kept = _retained(history, http.generator.max_length)
    output = [item for message in kept for item in items.write_items(message)]
    head = {"id": f"resp_{secrets.token_hex(12)}", "object": "response.compaction", "created_at": int(time.time())}
    body = {**head, "output": [*output, items.compaction_item(summary)], "usage": usage_of(finish, 0)}
    await http.send_json(body, sum(len(message.text) for message in kept))


def _retained(history: Sequence[Message], most_characters: int) -> list[Message]:
    """Returns the system messages, and the latest user messages that fit, which is about a quarter of the context."""
    kept = []
    for message in reversed(history):
        if message.role is Role.USER and not items.is_summary(message):
            most_characters -= len(message.text)
            kept += [replace(message, images=())] * (most_characters >= 0)  # the summary stands for its images
        elif message.role is Role.SYSTEM:
            kept.append(message)
    return [message if message.info else replace(message, info=new_message_info()) for message in reversed(kept)]


ENDPOINTS = [
    Endpoint("POST", "/v1/responses/compact", "CompactResponse", compact, field_names=responses.FIELD_NAMES),
    Endpoint("POST", "/v1/responses/input_tokens", "CountInputTokens", count_tokens, field_names=responses.FIELD_NAMES),
]
