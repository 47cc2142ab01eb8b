"""Conversations that outgrow a context of 512 tokens."""

from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warmturn
from tests.support.models import letters_only, write_tiny_model
from tests.support.server import Server
from warmturn import FinishReason, Message
from warmturn_server.generation import truncation
from warmturn_server.runtime.prompt import common_length
from warmturn_server.text import messages as text

SYSTEM = Message("system", "Be brief.")
DROP = {"context_policy": "drop_oldest"}


@pytest.fixture(scope="module")
def small(tmp_path_factory, data_dir):
    folder = write_tiny_model(tmp_path_factory.mktemp("small") / "model", max_position_embeddings=512)
    with Server(folder, data_dir, "--precision", "fp32") as server:
        yield server.client


@pytest.mark.integration
def test_200_turns_run_to_the_end_mostly_warm(small):
    session, history, finishes = small.create_session(system_prompt=SYSTEM.text, **DROP), [], []
    for number, length in enumerate(np.random.default_rng(0).integers(2, 16, 200)):
        history.append(Message("user", f"{number:?<{length}}"))
        settings = letters_only(int(length), temperature=1, seed=number)
        reply = session.generate(history[-1].text, **settings).result()
        kept = [SYSTEM, *history[reply.finish.omitted_message_count :]]
        assert (kept[1].role, reply.finish.reason) == ("user", FinishReason.MAX_TOKENS)
        assert len(small.tokenize_chat(kept)) == reply.finish.usage.prompt_token_count
        assert number % 5 or small.chat_once(kept, **settings).text == reply.text
        history.append(reply.message)
        finishes.append(reply.finish)
    usages = [finish.usage for finish in finishes]
    warm = sum(now.cached_token_count >= last.prompt_token_count for last, now in pairwise(usages))
    print(f"{warm} of 200 turns were warm")
    assert warm >= 160
    assert 450 < max(usage.prompt_token_count for usage in usages) < 512
    assert list(session.messages()) == history
    session.clear()
    assert session.generate("Hi", max_tokens=1).result().finish.omitted_message_count == 0


def test_the_default_refuses_and_a_change_of_policy_goes_on(small):
    session = small.create_session(messages=[Message("user", "a" * 400), Message("assistant", "b")])
    with pytest.raises(warmturn.ContextExceededError, match="context_policy"):
        session.generate("c" * 200).result()
    assert session.update(**DROP).settings == DROP
    assert session.generate("c" * 200, max_tokens=1).result().finish.omitted_message_count == 2
    with pytest.raises(warmturn.ContextExceededError):
        session.generate("d" * 500).result()
    assert session.info().message_count == 4


def test_a_long_history_may_arrive_at_once(small):
    history = [Message("assistant" if n % 2 else "user", str(n)) for n in range(2001)]
    session = small.create_session(system_prompt=SYSTEM.text, messages=history[:1000], **DROP)
    session.append(*history[1000:])
    finish = session.generate(max_tokens=1).result().finish
    assert finish.usage.cached_token_count > finish.usage.prompt_token_count - 20
    assert 1960 < finish.omitted_message_count < 2000
    assert 1960 < small.chat_once([SYSTEM, *history], max_tokens=1, **DROP).finish.omitted_message_count < 2000


def test_a_raw_session_goes_on_within_a_budget_below_the_context(serve):
    session = serve("--precision", "fp32", "--kv-memory", 128 * 512).client.create_session(raw=True, **DROP)
    replies = [session.generate("" if n else "Once", **letters_only(20)).result() for n in range(30)]
    assert [len(reply.text) for reply in replies] == [20] * 30
    assert replies[-1].finish.omitted_message_count > 20


@given(st.lists(st.tuples(st.sampled_from("uuacct"), st.integers(0, 9)), min_size=1, max_size=30), st.integers(1, 60))
def test_no_call_is_parted_from_its_result(steps, limit):
    history, call_ids = [], []
    for index, (kind, size) in enumerate(steps):
        if kind == "c":
            call_ids.append(str(index))
            history.append(text.Message(text.Role.ASSISTANT, "x" * size, (text.ToolCall("f", "{}", str(index)),)))
        elif kind == "t" and call_ids:
            history.append(text.Message(text.Role.TOOL, "x" * size, tool_call_id=call_ids[size % len(call_ids)]))
        else:
            history.append(text.Message(text.Role.ASSISTANT if kind == "a" else text.Role.USER, "x" * size))
    system = text.Message(text.Role.SYSTEM, "s")

    def encode(conversation):
        return list("".join(message.text + "." for message in conversation.messages))

    def is_whole_from(start):
        results = [int(message.tool_call_id) for message in history[start:] if message.tool_call_id]
        return start == 0 or (history[start].role == "user" and min(results, default=start) >= start)

    for earlier in (0, None):
        prompt = truncation.fit(encode, text.Conversation((system, *history), datetime.now()), earlier, limit)
        assert is_whole_from(prompt.num_omitted)
        whole = encode(text.Conversation((system, *history[prompt.num_omitted :]), None))
        assert prompt.token_ids == whole or (prompt.num_omitted_results and len(whole) > limit)
        assert len(whole) <= limit or not any(map(is_whole_from, range(prompt.num_omitted + 1, len(history))))
        assert not prompt.num_omitted or 2 + sum(len(message.text) + 1 for message in history) > limit


@pytest.mark.integration
@pytest.mark.parametrize("is_one_turn", [False, True], ids=["turns", "tool calls"])
def test_a_history_that_is_sent_again_each_time_is_cut_in_large_steps(is_one_turn):
    def encode(conversation):
        call_ids = [call.id for message in conversation.messages for call in message.tool_calls]
        assert call_ids == [message.tool_call_id for message in conversation.messages if message.tool_call_id]
        return list("".join(f"{message.text}{message.tool_call_id}." for message in conversation.messages))

    history, prompts, limit = [text.Message(text.Role.USER, "Question")], [], 20_000
    for number, size in enumerate(np.random.default_rng(0).integers(100, 900, 600)):
        calls = (text.ToolCall("f", "{}", str(number)),) * is_one_turn
        history.append(text.Message(text.Role.ASSISTANT, "", calls))
        role, call_id = (text.Role.TOOL, str(number)) if is_one_turn else (text.Role.USER, "")
        history.append(text.Message(role, f"{number:x<{size}}", tool_call_id=call_id))
        prompts.append(truncation.fit(encode, text.Conversation(tuple(history), None), None, limit).token_ids)
        assert len(prompts[-1]) <= limit
        assert "".join(prompts[-1]).endswith(f"{history[-1].text}{call_id}.")
        assert "".join(prompts[-1]).startswith("Question") or not is_one_turn
    computed = sum(len(now) - common_length(last, now) for last, now in pairwise(prompts))
    assert computed < 3 * sum(len(message.text) for message in history)
