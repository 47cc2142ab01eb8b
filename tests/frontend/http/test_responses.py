"""Responses and conversations, through the openai SDK."""

import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import openai
import pydantic
import pytest

from tests.support.heavy import key_of, long_export, write_keys
from tests.support.models import letters_only, write_tiny_model
from tests.support.openai_api import LETTERS, connect, error_of
from tests.support.programs import eventually
from tests.support.refusals import refuses
from tests.support.server import HTTP
from warmturn import Message

TOOLS = [{"type": "function", "name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}]
NOT_FOUND = 404, "response_not_found", None


def respond(api, said, previous=None, max_output_tokens=6, extra_body=LETTERS, **more):
    more |= {"previous_response_id": previous.id} if previous else {}
    return api.responses.create(
        model="m", input=said, max_output_tokens=max_output_tokens, extra_body=extra_body, **more
    )


def texts(items):
    return [item.content[0].text for item in items]


def history(api, response):
    return texts(api.responses.input_items.list(response.id, order="asc"))


def is_warm(response, previous):
    return response.usage.input_tokens_details.cached_tokens >= previous.usage.input_tokens


def text_of(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def until_ended(api, response_id):
    return eventually(lambda: (found := api.responses.retrieve(response_id)).status != "in_progress" and found, 90)


def test_a_chain_is_one_warm_session_and_each_response_has_its_own_instructions(api, client):
    first = respond(api, "One", instructions="Be brief.", metadata={"a": "é"})
    second = respond(api, "Two", first, instructions="Be brief.")
    third = respond(api, [{"role": "developer", "content": "Now"}, {"role": "user", "content": "Three"}], second)
    said = [Message("user", "One"), Message("assistant", first.output_text), Message("user", "Two")]
    expected = client.chat_once([Message("system", "Be brief."), *said], **letters_only(6))
    assert (second.output_text, second.usage.input_tokens) == (expected.text, expected.finish.usage.prompt_token_count)
    said += Message("assistant", second.output_text), Message("system", "Now"), Message("user", "Three")
    assert (third.usage.input_tokens, is_warm(second, first)) == (len(client.tokenize_chat(said)), True)
    assert (first.status, first.incomplete_details.reason, first.metadata) == (
        "incomplete",
        "max_output_tokens",
        {"a": "é"},
    )
    assert [api.responses.retrieve(own.id) for own in (first, second, third)] == [first, second, third]
    listed = list(api.responses.input_items.list(third.id, limit=2))
    assert [item.role for item in listed] == ["user", "developer", "assistant", "user", "assistant", "user"]
    assert listed[2].id == second.output[0].id
    (session,) = client.list_sessions()
    assert (session.message_count, session.ttl.days) == (7, 30)
    copy = client.import_session(client.session(session.id).export(), session_id="copy")
    assert list(copy.messages())[:6] == said


def test_branches_see_only_their_own_past(api, client):
    root = respond(api, "Root " * 9)
    with ThreadPoolExecutor(4) as pool:
        branches = list(pool.map(lambda number: respond(api, str(number), root), range(4)))
    for number, branch in enumerate(branches):
        leaf = respond(api, "Leaf", branch)
        assert history(api, leaf) == ["Root " * 9, root.output_text, str(number), branch.output_text, "Leaf"]
        assert is_warm(branch, root)
    assert len(list(client.list_sessions())) == 4


def test_a_response_that_is_not_stored_or_fails_leaves_nothing(api, client):
    assert error_of(api.responses.retrieve, respond(api, "One", store=False).id) == NOT_FOUND
    first = respond(api, "One " * 9)
    second = respond(api, "Two", first)
    unstored = respond(api, "Two", first, store=False)
    assert (unstored.output_text, unstored.usage.input_tokens) == (second.output_text, second.usage.input_tokens)
    assert is_warm(unstored, first)
    assert error_of(respond, api, "More", unstored) == (404, "previous_response_not_found", "previous_response_id")
    for previous in (None, first, second):
        assert error_of(respond, api, "x" * 140_000, previous, stream=True) == (400, "context_length_exceeded", None)
    with respond(api, "Dropped", first, max_output_tokens=10**5, stream=True) as stream:
        next(stream)
    eventually(lambda: [own.message_count for own in client.list_sessions()] == [4])


def test_a_deleted_response_leaves_its_chain_and_its_branches_at_once(serve, store_url):
    api = connect((server := serve(*HTTP, "--store", store_url)).base_url)
    chain = [respond(api, "0")]
    for number in range(1, 4):
        chain.append(respond(api, str(number), chain[-1]))
    twig = respond(api, "Twig", branch := respond(api, "Branch", chain[1]))
    leaf = respond(api, "Leaf", branch)

    def sessions():
        return sorted((own.preview, own.message_count) for own in server.client.list_sessions())

    for gone in (chain[2], chain[0]):
        api.responses.delete(gone.id)
        assert error_of(api.responses.retrieve, gone.id) == NOT_FOUND
    assert history(api, chain[3]) == ["1", chain[1].output_text, "3"]
    assert history(api, leaf) == ["1", chain[1].output_text, "Branch", branch.output_text, "Leaf"]
    assert (sessions(), api.responses.retrieve(chain[3].id)) == ([("1", 4), ("1", 6), ("1", 6)], chain[3])
    said = [Message("user", "1"), Message("assistant", chain[1].output_text), Message("user", "3")]
    said += Message("assistant", chain[3].output_text), Message("user", "On")
    last = respond(api, "On", chain[3])
    assert last.output_text == server.client.chat_once(said, **letters_only(6)).text
    for gone in (branch, chain[1], twig, last):
        api.responses.delete(gone.id)
    assert sessions() == [("3", 2), ("Leaf", 2)]
    running = respond(api, "Go", max_output_tokens=10**5, background=True)
    for gone in (running, chain[3], leaf):
        api.responses.delete(gone.id)
    assert (error_of(api.responses.delete, running.id), sessions()) == (NOT_FOUND, [])


def test_responses_that_are_deleted_at_once_all_go(api, client):
    for _ in range(5):
        chain = [respond(api, "0")]
        for number in range(1, 4):
            chain.append(respond(api, str(number), chain[-1]))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(api.responses.delete, [own.id for own in chain]))
        assert list(client.list_sessions()) == []


@pytest.mark.parametrize("background", [False, True])
def test_a_running_response_goes_on_when_the_one_before_it_is_deleted(api, client, background):
    first = respond(api, "One")
    with respond(api, "Two", first, max_output_tokens=10**5, background=background, stream=True) as stream:
        second = next(stream).response
        api.responses.delete(first.id)
        (session,) = client.list_sessions()
        assert (session.message_count, client.session(session.id).cancel_turn()) == (0, True)
        ended = list(stream)[-1].response
    assert (history(api, second), api.responses.retrieve(second.id)) == (["Two"], ended)
    assert [(own.preview, own.message_count) for own in client.list_sessions()] == [("Two", 2)]


def test_a_result_whose_call_was_deleted_is_read_as_the_users(scripted):
    api, scripts = scripted
    asking = api.responses.create(model="m", input="Hi", tools=TOOLS, extra_body=scripts["calls"])
    result = {"type": "function_call_output", "call_id": asking.output[1].call_id, "output": "Sunny"}
    answer = respond(api, [result], asking)
    api.responses.delete(asking.id)
    assert [item.output for item in api.responses.input_items.list(answer.id)] == ["Sunny"]
    resent = [{"role": "user", "content": "Sunny"}, *answer.output, {"role": "user", "content": "On"}]
    assert respond(api, "On", answer).usage.input_tokens == respond(api, resent, store=False).usage.input_tokens


def test_a_running_response_that_is_not_background_says_why_it_cannot_be_cancelled(api, client):
    with respond(api, "Go", max_output_tokens=10**5, stream=True) as stream:
        running = next(stream).response
        with pytest.raises(openai.BadRequestError, match=r"not created with background.*close its connection"):
            api.responses.cancel(running.id)
        assert error_of(respond, api, "On", running)[:2] == (409, "previous_response_in_progress")
        assert list(client.list_sessions()) == []  # so a kill would leave nothing
    eventually(lambda: error_of(api.responses.cancel, running.id) == NOT_FOUND)


def test_a_chain_grows_by_its_turns_survives_a_kill_is_warm_after_a_restart_and_expires(serve, tmp_path):
    options = *HTTP, "--store", f"sqlite:{tmp_path}/s.db", "--kv-dir", tmp_path / "kv"
    api, last, sizes = connect((server := serve(*options)).base_url), None, []
    for _ in range(20):
        last = respond(api, secrets.token_hex(100), last)
        with closing(sqlite3.connect(tmp_path / "s.db")) as sql:
            sizes += sql.execute("SELECT SUM(bytes) FROM sizes").fetchone()
    assert sizes[-1] - sizes[-2] < 1.2 * (sizes[2] - sizes[1])
    server.kill()
    api = connect((server := serve(*options)).base_url)
    assert api.responses.retrieve(last.id) == last
    last = respond(api, "After the kill", last)
    assert len(history(api, last)) == 41
    server.stop()
    api = connect(serve(*options, "--response-ttl", "1s").base_url)
    assert is_warm(respond(api, "After the restart", last), last)
    brief = respond(api, "Brief")
    with pytest.raises(openai.NotFoundError):
        eventually(lambda: not api.responses.retrieve(brief.id))


def test_reasoning_and_calls_stream_as_items_and_can_be_sent_back(scripted):
    api, scripts = scripted
    for name, kinds in (("thinks", ["reasoning", "message"]), ("calls", ["message", "function_call"])):
        request = {"model": "m", "input": "Hi", "tools": TOOLS, "extra_body": scripts[name]}
        with api.responses.stream(**request) as stream:
            numbers = [event.sequence_number for event in stream]
            assert (numbers, [item.type for item in stream.get_final_response().output]) == (
                list(range(len(numbers))),
                kinds,
            )
        *events, last = api.responses.create(stream=True, **request)
        response = last.response
        assert ([item.type for item in response.output], response.status) == (kinds, "completed")
        assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
        assert (api.responses.retrieve(response.id), text_of(events)) == (response, response.output_text)
        more = {"role": "user", "content": "On"}
        if name == "calls":
            more = {"type": "function_call_output", "call_id": response.output[1].call_id, "output": "2"}
        else:
            assert (response.output[0].content[0].text, response.usage.output_tokens_details.reasoning_tokens) == (
                "Hm.",
                2,
            )
        chained = respond(api, [more], response, tools=TOOLS)
        resent = respond(api, [{"role": "user", "content": "Hi"}, *response.output, more], tools=TOOLS, store=False)
        assert chained.usage.input_tokens == resent.usage.input_tokens


def test_a_text_format_and_log_probabilities(api):
    class Answer(pydantic.BaseModel):
        is_sure: bool

    assert isinstance(api.responses.parse(model="m", input="Hi", text_format=Answer).output_parsed, Answer)
    *events, last = respond(api, "Hi", top_logprobs=2, include=["message.output_text.logprobs"], stream=True)
    logprobs = last.response.output[0].content[0].logprobs
    assert ("".join(own.token for own in logprobs), len(logprobs[0].top_logprobs)) == (text_of(events), 2)
    assert api.responses.retrieve(last.response.id) == last.response


def test_a_background_response_is_resumed_and_cancelled_from_any_replica(serve, store_url):
    near, far = (connect(serve(*HTTP, "--store", store_url).base_url) for _ in range(2))
    with respond(near, "Go", max_output_tokens=10**5, temperature=1, background=True, stream=True) as stream:
        seen = list(islice(stream, 40))
    response = seen[0].response
    assert (response.status, far.responses.retrieve(response.id).status, history(far, response)) == (
        "queued",
        "in_progress",
        ["Go"],
    )
    assert error_of(respond, far, "Next", response)[:2] == (409, "previous_response_in_progress")
    live = [api.responses.retrieve(response.id, stream=True, starting_after=39) for api in (near, far)]
    cancelled = far.responses.cancel(response.id)
    assert (cancelled.status, near.responses.cancel(response.id)) == ("cancelled", cancelled)
    whole = list(near.responses.retrieve(response.id, stream=True))
    assert [seen + list(rest) for rest in live] == [whole, whole]
    assert [event.sequence_number for event in whole] == list(range(len(whole)))
    assert (text_of(whole), whole[-1].response) == (cancelled.output_text, cancelled)
    assert list(far.responses.retrieve(response.id, stream=True, starting_after=len(whole) - 2)) == whole[-1:]
    foreground = respond(far, "Next", cancelled)
    assert error_of(far.responses.cancel, foreground.id)[0] == 400


def test_another_replica_finishes_a_background_response_and_says_if_its_text_changed(serve, tmp_path):
    options = *HTTP, "--store", f"sqlite:{tmp_path}/s.db"
    doomed, other = serve(*options), serve(*options, model=write_tiny_model(tmp_path / "other", seed=1))
    with respond(connect(doomed.base_url), "Go", max_output_tokens=2000, background=True, stream=True) as stream:
        response = next(stream).response
        seen = list(islice(stream, 40))
        doomed.kill()
    ended = until_ended(api := connect(other.base_url), response.id)
    assert (len(ended.output_text), ended.output_text.startswith(text_of(seen))) == (2000, False)
    assert error_of(api.responses.retrieve, response.id, stream=True, starting_after=40)[:2] == (409, "reply_restarted")
    assert text_of(api.responses.retrieve(response.id, stream=True)) == ended.output_text


def test_a_failure_in_mid_reply_ends_a_stream_and_is_kept_for_a_background_response(serve, store_url):
    api = connect((server := serve(*HTTP, "--store", store_url)).base_url)
    impossible = {"name": "n", "schema": {"const": 1, "not": {}}}
    text = {"format": {"type": "json_schema", **impossible}}
    *_, last = respond(api, "Go", text=text, stream=True)
    assert (last.type, list(server.client.list_sessions())) == ("response.failed", [])
    chat = {"messages": [{"role": "user", "content": "Go"}], "extra_body": LETTERS, "stream": True}
    with pytest.raises(openai.APIError, match="does not hold"):
        list(
            api.chat.completions.create(
                model="m", response_format={"type": "json_schema", "json_schema": impossible}, **chat
            )
        )
    first = respond(api, "One")
    failed = until_ended(api, respond(api, "Go", first, text=text, background=True).id)
    assert error_of(respond, api, "On", failed) == (400, "invalid_value", "previous_response_id")
    assert respond(api, "Again", first).output_text
    assert (failed.status, list(api.responses.retrieve(failed.id, stream=True))[-1].response) == ("failed", failed)
    api.responses.delete(failed.id)
    assert (error_of(api.responses.retrieve, failed.id), api.responses.retrieve(first.id)) == (NOT_FOUND, first)


def test_truncation_drops_old_turns_and_keeps_the_instructions(serve, tmp_path):
    api = connect(serve(*HTTP, model=write_tiny_model(tmp_path / "short", max_position_embeddings=256)).base_url)
    last = respond(api, [{"role": "developer", "content": "Old"}, {"role": "user", "content": "Hi"}])
    for _ in range(12):
        last = respond(api, "Another turn", last, truncation="auto", instructions="Stay. " * 10)
        assert 60 < last.usage.input_tokens < 256
    assert len(history(api, last)) == 26
    assert error_of(respond, api, "More", last)[1] == "context_length_exceeded"


def test_either_api_carries_a_conversation_on(api, client):
    conversation = api.conversations.create(items=[{"role": "user", "content": "Old " * 9}], metadata={"user": "7"})
    first = respond(api, "", conversation=conversation.id)
    by_grpc = client.session(conversation.id).generate("Two", **letters_only(3)).result()
    third = respond(api, "Three", conversation={"id": conversation.id})
    assert by_grpc.finish.usage.cached_token_count >= first.usage.input_tokens
    assert third.usage.input_tokens_details.cached_tokens >= by_grpc.finish.usage.prompt_token_count
    said = ["Old " * 9, first.output_text, "Two", by_grpc.text, "Three", third.output_text]
    aside = respond(api, "Aside", third)
    api.responses.delete(third.id)
    assert (texts(api.conversations.items.list(conversation.id, order="asc")), history(api, aside)) == (
        said,
        [*said, "Aside"],
    )
    updated_at = int(client.session(conversation.id).info().update_time.timestamp())  # each turn moves it
    assert api.conversations.retrieve(conversation.id).to_dict() == conversation.to_dict() | {"updated_at": updated_at}
    assert api.conversations.update(conversation.id, metadata={"user": "8"}).metadata == {"user": "8"}
    assert [own.id for own in client.list_sessions(labels={"user": "8"})] == [conversation.id]
    assert api.conversations.delete(conversation.id).deleted
    assert error_of(api.responses.retrieve, first.id) == NOT_FOUND
    assert error_of(respond, api, "Hi", conversation=conversation.id) == (404, "conversation_not_found", "conversation")

    session = client.create_session(session_id="a:b@c", system_prompt="Be brief.", **letters_only(4))
    response = respond(api, "Hi", conversation=session.id, max_output_tokens=None, extra_body=None, instructions="Now.")
    prompt = client.tokenize_chat([Message("system", "Be brief.\n\nNow."), Message("user", "Hi")])
    assert (len(api.responses.retrieve(response.id).output_text), response.usage.input_tokens) == (4, len(prompt))
    with session.generate("Busy", max_tokens=10**5) as turn:
        next(turn)
        assert error_of(respond, api, "Hi", conversation=session.id)[:2] == (409, "conversation_locked")


def test_items_are_added_paged_found_and_deleted(scripted):
    api, calls = (
        scripted[0],
        [{"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"} for name in "ab"],
    )
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    exchange = [{"role": "user", "content": "Hi"}, thought, {"role": "assistant", "content": "Wait"}, *calls]
    exchange.append({"type": "function_call_output", "call_id": "a", "output": "1"})
    conversation, items = api.conversations.create().id, api.conversations.items
    assert list(items.list(conversation)) == []
    added = [item for _ in range(7) for item in items.create(conversation, items=exchange).data]
    assert [item.type for item in added[:6]] == [own.get("type", "message") for own in exchange]
    for limit in (1, 4, 42, 100):
        assert (
            list(items.list(conversation, limit=limit, order="asc"))
            == added
            == list(items.list(conversation, limit=limit))[::-1]
        )
    assert error_of(items.list, conversation, after="msg_none") == (404, "item_not_found", "after")
    assert error_of(items.delete, added[-3].id, conversation_id=conversation) == (400, "invalid_value", "item_id")
    for index in (-1, -1, -2, 2, 1, 0):
        gone = added.pop(index)
        assert items.retrieve(gone.id, conversation_id=conversation) == gone
        items.delete(gone.id, conversation_id=conversation)
        assert list(items.list(conversation, order="asc")) == added
        assert error_of(items.retrieve, gone.id, conversation_id=conversation)[0] == 404


def test_items_whose_ids_were_their_positions_keep_them(api, client):
    """An export without ids stands for the messages that the first release stored."""
    session, items = client.import_session(long_export(6, num_kept=6)), api.conversations.items
    for gone, left in (("msg_1", "02345"), ("msg_2", "0345"), ("msg_0", "345")):
        items.delete(gone, conversation_id=session.id)
        assert [item.id for item in items.list(session.id, order="asc")] == [f"msg_{at}" for at in left]
        assert error_of(items.retrieve, gone, conversation_id=session.id)[0] == 404
    copy = client.import_session(session.export(), session_id="copy")
    assert [(item.id, item.create_time) for item in copy.transcript()] == [(at, None) for at in "345"]


def test_a_background_response_counts_against_stored_bytes_from_its_start(serve, tmp_path):
    keys = write_keys(tmp_path / "keys.toml", {"a": {"max_stored_bytes": 100_000}})
    api = connect(serve(*HTTP, "--api-keys", keys).base_url, key_of("a"))
    options = {"background": True, "user": "x" * 60_000, "max_output_tokens": 10**5}
    running = respond(api, "Go", **options)
    assert error_of(respond, api, "Go", **options)[:2] == (429, "rate_limit_exceeded")
    api.responses.delete(running.id)
    eventually(lambda: not refuses(lambda: respond(api, "Go", user=options["user"]), openai.RateLimitError))
