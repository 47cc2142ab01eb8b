"""A user's program that makes every RPC and prints the results: python client_program.py ADDRESS"""

import sys

import warmturn
from warmturn import Message

SETTINGS = {"max_tokens": 6, "seed": 1, "temperature": 1, "token_bias": dict.fromkeys(range(97, 123), 50)}


def show(reply):
    finish = reply.finish
    print(reply.text, reply.ids, finish.reason, finish.usage, finish.cache_source, finish.cache_miss, finish.replayed)


def show_error(call):
    try:
        call()
    except warmturn.WarmturnError as error:
        print(type(error).__name__, error.reason, sorted(item for item in error.metadata.items() if item[0] != "etag"))


with warmturn.Client(sys.argv[1], retry_seconds=0) as client:
    print(client.get_model())
    session = client.create_session(session_id="chat", system_prompt="Be brief. " * 9, ttl=3600, **SETTINGS)
    show(session.generate("Hi", request_id="first").result())
    show(session.generate("Hi", request_id="first").result())
    print(session.append(Message("user", "Note this."), Message("assistant", "Yes.")).message_count)
    print(session.update(top_k=5).settings)
    show(session.generate("And?", regex="[a-c]{3}").result())
    show(session.fork("fork", keep_message_count=3).generate().result())
    print(session.rewind(2).message_count, session.cancel_turn(), list(session.messages(page_size=1)))
    print(client.import_session(session.export(include_cache=True), session_id="copy").imported)
    print(session.clear().message_count, [info.id for info in client.list_sessions(page_size=2)])
    show_error(lambda: session.clear(etag="old").id)
    session.delete()
    show_error(session.info)
    show_error(lambda: client.complete("Hi", top_p=0).result())

    show(client.chat([Message("user", "Hello")], **SETTINGS).result())
    show(client.chat_once([Message("user", "Hello")], **SETTINGS))
    show(client.complete("Once upon", stop="e", **SETTINGS).result())
    print(round(client.score("Once upon a time").perplexity), [round(x, 2) for x in client.embed("A cat")[:4]])
    print(client.detokenize(client.tokenize("Héllo")), client.tokenize_chat([Message("user", "Hi")]))
