"""What the fixtures in stored/ hold."""

from datetime import timedelta

from warmturn import Message, Tool, ToolCall

SETUP = {
    "system_prompt": "Wees kort, één zin.",
    "tools": (Tool("weather", "Today's.", {"type": "object"}),),
    "ttl": timedelta(days=36_000),
}
SETTINGS = {
    "temperature": 0.0,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.25,
    "seed": 2**64 - 1,
    "max_tokens": 3,
    "stop": ["\n"],
    "repeat_penalty": 1.5,
    "repeat_window": 0,
    "token_bias": {97: 500.0},
    "ignore_eos": False,
    "regex": "a+",
    "top_logprobs": 1,
    "tool_choice": "none",
    "separate_reasoning": False,
    "template_options": {"enable_thinking": False},
    "context_policy": "refuse",
}
HISTORY = [
    Message("user", "Rain?\r\n🙂"),
    Message("assistant", "", (ToolCall("weather", {"town": "Gent"}, "c1"),), reasoning="Look it up."),
    Message("tool", "Dry", tool_call_id="c1"),
]
TURN = {"prompt": "So?", "request_id": "r1", "top_k": 1}
MESSAGES = [*HISTORY, Message("user", "So?"), Message("assistant", "aaa")]
# Since format 2, the chat has labels, and a replica died in the session "cut" while it ran this turn.
LABELS = {"user": "zoë", "app": ""}
DETACHED = {"prompt": "Go on", "request_id": "d1", "detach": True, "max_tokens": 400, "token_bias": {97: 500.0}}
# Since format 3, "chat" and "cut" have had a splice, which gave them new uids.
