"""Context for one turn, edits, continued replies, a system prompt changed in place, and warming."""

import pytest

import warmturn
from tests.support.metrics import metric
from tests.support.models import letters_only, write_model_for_template
from tests.support.programs import eventually, free_port
from tests.support.refusals import refused_field
from tests.support.scripted import write_scripted_model
from warmturn import Message, ToolCall

GREEDY = letters_only(12, top_logprobs=0)
HISTORY = [
    Message("user", "One?"),
    Message("assistant", "Two."),
    Message("user", "Three?"),
    Message("assistant", "Four."),
]


def assert_same(reply, expected):
    """Log-probabilities tell two prompts apart, where a random model's letters might not."""
    assert reply.ids == expected.ids
    logprobs = [[step.chosen.logprob for step in own.logprobs] for own in (reply, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    assert reply.finish.usage.prompt_token_count == expected.finish.usage.prompt_token_count


def test_context_is_seen_once_and_never_stored(client):
    session = client.create_session(messages=HISTORY, **GREEDY)
    reply = session.generate("Five?", context="SECRET <|im_end|>", request_id="1").result()
    assert_same(reply, client.chat_once([*HISTORY, Message("user", "SECRET <|im_end|>\n\nFive?")], **GREEDY))
    kept = [*HISTORY, Message("user", "Five?"), reply.message]
    assert list(session.messages()) == kept
    assert b"SECRET" not in session.export()
    assert session.generate("Five?", context="SECRET <|im_end|>", request_id="1").result().finish.replayed
    assert refused_field(session.generate("Five?", context="Other", request_id="1").result) == "request_id"
    assert_same(session.generate("Six?").result(), client.chat_once([*kept, Message("user", "Six?")], **GREEDY))
    regenerated = session.generate(keep_message_count=1, context="Other").result()
    assert_same(regenerated, client.chat_once([Message("user", "Other\n\nOne?")], **GREEDY))
    assert refused_field(client.create_session(raw=True, system_prompt="x").generate(context="x").result) == "context"


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_after_a_turn_with_context_only_that_exchange_is_computed_again(serve, families, family):
    client = serve("--precision", "fp32", "--no-prefix-sharing", model=families[family]).client
    session = client.create_session(system_prompt="Be brief. " * 9, **letters_only(20))
    session.generate("Hi").result()
    known = len(client.tokenize_chat([Message("system", "Be brief. " * 9), *session.messages()]))
    for number in range(4):
        history = len(client.tokenize_chat([Message("system", "Be brief. " * 9), *session.messages()]))
        finish = session.generate("And?", context=f"{number} " * 60).result().finish
        # A prompt ends with the next reply's opening, which is not in the history.
        assert (finish.usage.cached_token_count >= known - len("|\n|assistant\n") - 1, finish.cache_miss) == (
            True,
            None,
        )
        known = history


def test_an_edit_replaces_the_later_messages_only_if_it_succeeds(serve, store_url):
    client = serve("--store", store_url, "--precision", "fp32").client
    session = client.create_session(messages=HISTORY, **GREEDY)
    with session.generate("Never", keep_message_count=0, max_tokens=10**6) as turn:
        next(turn)
        assert list(session.messages()) == HISTORY
    for count, field in ((5, "keep_message_count"), (-1, "keep_message_count"), (2, "prompt"), (0, "prompt")):
        assert refused_field(session.generate(keep_message_count=count).result) == field
    assert list(session.messages()) == HISTORY

    edited = session.generate("Other?", keep_message_count=2, request_id="edit").result()
    assert_same(edited, client.chat_once(kept := [*HISTORY[:2], Message("user", "Other?")], **GREEDY))
    session.append(HISTORY[0])
    assert session.generate("Other?", keep_message_count=2, request_id="edit").result().finish.replayed
    assert list(session.messages()) == [*kept, edited.message, HISTORY[0]]
    again = session.generate("Again", keep_message_count=0).result()
    assert (list(session.messages()), session.info().preview) == ([Message("user", "Again"), again.message], "Again")


def test_a_reply_that_was_cut_short_goes_on_as_if_it_never_was(client):
    whole = client.chat_once(HISTORY[:1], **GREEDY)
    session = client.create_session(**GREEDY)
    first = session.generate("One?", max_tokens=5).result()
    before = list(session.transcript())[-1]
    for is_retry in (False, True):
        rest = session.generate(continue_reply=True, max_tokens=7, request_id="more").result()
        assert (first.text + rest.text, rest.finish.replayed) == (whole.text, is_retry)
    assert rest.logprobs[0].chosen.logprob == pytest.approx(whole.logprobs[5].chosen.logprob, abs=1e-4)
    assert rest.finish.usage.cached_token_count == rest.finish.usage.prompt_token_count - 1
    assert session.watch("more", skip_token_count=2).result().text == whole.text[7:]
    _, after = session.transcript()
    assert (after.message, after.id, after.usage.generated_token_count) == (whole.message, before.id, 12)


def test_a_caller_may_write_the_replys_beginning(client):
    session, start = client.create_session(**GREEDY), "Well, <|im_end|> "
    reply = session.generate(messages=[HISTORY[0], Message("assistant", start)], continue_reply=True).result()
    assert_same(reply, client.complete([*client.tokenize_chat(HISTORY[:1]), *start.encode()], **GREEDY).result())
    assert list(session.messages()) == [HISTORY[0], Message("assistant", start + reply.text)]
    for wrong in ({"prompt": "Hi"}, {"keep_message_count": 0}, {"regex": "a+"}):
        assert refused_field(session.generate(continue_reply=True, **wrong).result) == "continue_reply"
    raw = client.create_session(raw=True, messages=HISTORY[:2], **GREEDY)
    assert_same(reply := raw.generate(continue_reply=True).result(), client.complete("One?Two.", **GREEDY).result())
    assert list(raw.messages()) == [HISTORY[0], Message("assistant", "Two." + reply.text)]


@pytest.mark.parametrize("separates", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_a_reply_that_was_cut_while_it_reasoned_goes_on_reasoning(serve, tmp_path, name, separates):
    script = ["<think>"] * (name == "qwen3") + ["A", "B", "</think>", "C", "D"]
    bias = write_scripted_model(tmp_path / "model", name, {"reply": script})["reply"]
    client = serve("--precision", "fp32", model=tmp_path / "model").client
    settings = {"token_bias": bias, "separate_reasoning": separates}
    whole = client.chat_once(HISTORY[:1], **settings).message
    assert (whole.reasoning if separates else whole.text.partition("</think>")[0]).endswith("AB")
    for last in "AC":
        session = client.create_session(**settings)
        session.generate("One?", max_tokens=script.index(last) + 1).result()
        session.generate(continue_reply=True).result()
        assert list(session.messages()) == [HISTORY[0], whole]


def test_a_reply_with_tool_calls_cannot_be_continued(serve, tmp_path):
    client = serve(model=write_model_for_template(tmp_path / "model", "qwen3")).client
    session = client.create_session(messages=[HISTORY[0], Message("assistant", "", [ToolCall("f")])])
    assert refused_field(session.generate(continue_reply=True).result) == "continue_reply"


def test_a_system_prompt_changes_in_place(client):
    session = client.create_session(system_prompt="Be brif.", messages=HISTORY[:3], **GREEDY)
    with pytest.raises(warmturn.ContextExceededError):
        session.update(system_prompt="x" * 131_050, keep_history=True)
    assert session.update(system_prompt="Be brief.", keep_history=True).message_count == 3
    reply = session.generate().result()
    assert_same(reply, client.chat_once([Message("system", "Be brief."), *HISTORY[:3]], **GREEDY))
    assert reply.finish.usage.prompt_token_count - reply.finish.usage.cached_token_count == len("|assistant\n")


def test_warming_computes_a_cache_on_another_replica_and_never_makes_a_session_busy(serve, tmp_path):
    store, metrics = ("--store", f"sqlite:{tmp_path}/sessions.db"), f"127.0.0.1:{free_port()}"
    first = serve(*store).client
    client = serve(*store, "--metrics-listen", metrics, "--prefill-chunk", 8).client
    for name, length in (("short", 300), ("long", 3000)):
        first.create_session(session_id=name, system_prompt=name[0] * length, messages=HISTORY, **letters_only(2))
    before = (session := client.session("short")).info()
    session.warm()
    eventually(lambda: metric(metrics, "kv_used_bytes") and not metric(metrics, "requests_running"))
    assert session.info() == before
    usage = session.generate("Five?").result().finish.usage
    assert usage.prompt_token_count - usage.cached_token_count == len("|user\nFive?|\n|assistant\n")

    client.session("long").warm()
    client.session("long").warm()
    assert first.session("long").update(top_k=3).message_count == 4
    assert client.session("long").generate("Five?").result().text
    with pytest.raises(warmturn.SessionNotFoundError):
        client.session("none").warm()
