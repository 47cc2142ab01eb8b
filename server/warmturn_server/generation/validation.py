"""Checks the tools and messages that callers give, and puts tool results in the order that templates assume."""

import re
from collections.abc import Sequence
from itertools import groupby

from warmturn_server.errors import invalid, quoted
from warmturn_server.generation.limits import MAX_ID_LENGTH, Limits, check_count, check_metadata
from warmturn_server.generation.settings import TOOL_MODES
from warmturn_server.text import json_text
from warmturn_server.text.messages import Image, Message, Role, Tool, images_of
from warmturn_server.util.fair_pool import checkpoint

# Templates write names between quotes, or as code, without escaping them.
_NAME = re.compile(rf"[A-Za-z0-9_.-]{{1,{MAX_ID_LENGTH}}}")


def check_tools(tools: Sequence[Tool], limits: Limits) -> None:
    """Validates the names, schemas and total size of tool declarations."""
    size = sum(len(tool.parameters.encode()) + len(tool.description.encode()) for tool in tools)
    check_count("tools", size, "bytes", limits.max_grammar_size, "--max-grammar-size")
    for index, tool in enumerate(tools):
        _check_name(f"tools[{index}].name", tool.name)
        if tool.name in TOOL_MODES or any(tool.name == other.name for other in tools[:index]):
            raise invalid(f"tools[{index}].name", f"{quoted(tool.name)} is taken, by another tool or by tool_choice")
        if json_text.read_object(f"tools[{index}].parameters", tool.schema).get("type", "object") != "object":
            raise invalid(f"tools[{index}].parameters", "must describe an object, with a property for each argument")


def call_ids_of(messages: Sequence[Message]) -> set[int]:
    """Returns the hashes of the ids of the tool calls in these messages."""
    return {hash(call.id) for message in messages for call in message.tool_calls}


def check_messages(messages: Sequence[Message], call_ids: set[int], first_index: int = 0) -> None:
    """Validates new messages, and adds to `call_ids`. A tool result must answer one of those, or a call among them."""
    for index, message in enumerate(messages, first_index):
        field = f"messages[{index}]"
        for name, role in (("tool_calls", Role.ASSISTANT), ("reasoning", Role.ASSISTANT), ("tool_call_id", Role.TOOL)):
            if getattr(message, name) and message.role is not role:
                raise invalid(f"{field}.{name}", f"is only for ROLE_{role.name}")
        if message.images and message.role not in (Role.USER, Role.TOOL):
            raise invalid(field, "has an image, which only a user's message or a tool's result may")
        if (places := [image.at for image in message.images]) != sorted(min(at, len(message.text)) for at in places):
            raise invalid(field, "has images that are out of order")
        check_metadata(message.metadata, f"{field}.metadata")
        if message.tool_call_id and hash(message.tool_call_id) not in call_ids:
            raise invalid(f"{field}.tool_call_id", f"{quoted(message.tool_call_id)} is not the id of an earlier call")
        for number, call in enumerate(message.tool_calls):
            _check_name(f"{field}.tool_calls[{number}].name", call.name)
            json_text.read_object(f"{field}.tool_calls[{number}].arguments", call.arguments or "{}")
            call_ids.add(hash(call.id))
            checkpoint()


def results_in_order(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Sorts tool results like their calls. Templates write no ids, so models match them by order."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role is Role.TOOL):
        run = list(group)
        ranks = {call.id: rank for rank, call in enumerate(ordered[-1].tool_calls if is_result and ordered else ())}
        if all(message.tool_call_id and message.tool_call_id in ranks for message in run):
            run = [run[index] for _, index in sorted((ranks[item.tool_call_id], i) for i, item in enumerate(run))]
        ordered += run
    return tuple(ordered)


def images_in_order(messages: tuple[Message, ...]) -> tuple[Image, ...]:
    """Returns the images of messages as their prompt has them."""
    return images_of(messages) and images_of(results_in_order(messages))


def _check_name(field: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise invalid(field, f"must be 1 to {MAX_ID_LENGTH} ASCII letters, digits and _.-, not {quoted(name)}")
