"""The heavy callers of the isolation benchmark, each a tenant. Usage: ADDRESS BASE_URL SECONDS NAME..."""

import asyncio
import itertools
import json
import re
import sys
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from urllib.parse import urljoin, urlsplit

import grpc
import h11
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.support.heavy import costly_schema, credentials, long_export, many_arrays
from tests.support.server import SMALL_WINDOW
from warmturn.v1 import generation_pb2 as common
from warmturn.v1 import model_service_pb2 as model
from warmturn.v1 import session_service_pb2 as sessions

ONE_AT_A_TIME = {"max_concurrent_requests": 1}
TWO_AT_A_TIME = {"max_concurrent_requests": 2}
HI = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
LARGE_RESPONSE = {"model": "m", "input": "Hi", "background": True, "max_output_tokens": 4, "user": "u" * 4_000_000}
CALLERS = {}


def caller(title, **quotas):
    def register(function):
        CALLERS[function.__name__] = title, quotas, function
        return function

    return register


class Http:
    """A tenant's HTTP client, with a connection for each request. It too sends bytes that were encoded once."""

    def __init__(self, base_url, headers, outcomes):
        self._url, self._headers, self._outcomes = urlsplit(base_url), headers, outcomes

    async def connect(self):
        return await asyncio.open_connection(self._url.hostname, self._url.port)

    async def once(self, method, path, data=b"", *, reads=True):
        """Returns an answer's first piece, or waits for as long as a refusal asks. Unless it `reads`, it stalls."""
        headers = [*self._headers, ("host", self._url.netloc), ("content-length", str(len(data)))]
        (reader, writer), parser = await self.connect(), h11.Connection(h11.CLIENT)

        async def next_event():
            while (event := parser.next_event()) is h11.NEED_DATA:
                parser.receive_data(await reader.read(1 << 20))
            return event

        try:
            writer.write(parser.send(h11.Request(method=method, target=urljoin("/v1/", path), headers=headers)))
            for start in range(0, len(data), 1 << 18):
                writer.write(memoryview(data)[start : start + (1 << 18)])
                await writer.drain()
            head = await next_event()
            self._outcomes[head.status_code] += 1
            if head.status_code == 200 and not reads:
                await asyncio.Future()
            first = await next_event()
            while isinstance(await next_event(), h11.Data):
                pass
        except (ConnectionError, h11.RemoteProtocolError):
            self._outcomes["dropped"] += 1
            return None
        finally:
            writer.transport.abort()
        await asyncio.sleep(int(dict(head.headers).get(b"retry-after", 0)))
        return first.data if head.status_code == 200 else None

    async def repeat(self, count, method, path, body=b"", *, reads=True, pause=0):
        """Sends a request again and again, `count` at a time."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        while True:
            await asyncio.gather(
                *(self.once(method, path, data, reads=reads) for _ in range(count)), asyncio.sleep(pause)
            )

    async def store(self, body):
        """Creates a response, and returns its path."""
        while not (answer := await self.once("POST", "responses", json.dumps(body).encode())):
            await asyncio.sleep(0.1)
        return "responses/" + re.search(rb"resp_[^\"]+", answer)[0].decode()


class Tenant:
    """Sends bytes that it serialized once and parses no reply, since it shares the server's cores."""

    def __init__(self, address, base_url, name):
        # Its own connection, as a tenant on another machine would have.
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.aio.insecure_channel(address, options + SMALL_WINDOW * name.startswith("unread"))
        self.metadata, self.outcomes = credentials(name), Counter()
        self.http = Http(base_url, self.metadata, self.outcomes)

    def start(self, request, timeout=None):
        """Starts the RPC that a request, or a list of them, is for. Returns a function that starts it again."""
        pieces = [piece.SerializeToString() for piece in (request if isinstance(request, list) else [request])]
        kind = (request[0] if isinstance(request, list) else request).DESCRIPTOR
        (service,) = kind.file.services_by_name.values()
        path = f"/{service.full_name}/{kind.name.removesuffix('Request')}"
        if isinstance(request, list):
            return lambda: self.channel.stream_stream(path)(iter(pieces), metadata=self.metadata)
        return partial(self.channel.unary_stream(path), pieces[0], metadata=self.metadata, timeout=timeout)

    async def finish(self, call):
        """Reads a call to its end, and waits for as long as a refusal asks."""
        try:
            async for _ in call:
                pass
            self.outcomes["OK"] += 1
        except grpc.aio.AioRpcError as error:
            self.outcomes[error.code().name] += 1
            status, retry = rpc_status.from_call(error), error_details_pb2.RetryInfo()
            if status and any(detail.Unpack(retry) for detail in status.details):
                await asyncio.sleep(retry.retry_delay.ToTimedelta().total_seconds())

    async def once(self, request):
        await self.finish(self.start(request)())

    async def repeat(self, *requests, timeout=None):
        for start in itertools.cycle([self.start(request, timeout) for request in requests]):
            await self.finish(start())


def complete(max_tokens, **settings):
    return model.CompleteRequest(text="Hi", settings=common.Settings(max_tokens=max_tokens, **settings))


def pieces(data, session_id):
    starts = range(0, len(data), 1 << 20)
    return [sessions.ImportSessionRequest(session_id=session_id, data=data[at : at + (1 << 20)]) for at in starts]


@caller("Tokenizes a million digits, with a 0.6 s deadline", **ONE_AT_A_TIME)
async def digits(tenant):
    await tenant.repeat(model.TokenizeRequest(text="1234567890" * 100_000), timeout=0.6)


@caller("Sends prompts of 600,000 emoji", **ONE_AT_A_TIME)
async def emoji(tenant):
    await tenant.once(sessions.CreateSessionRequest(session_id="s"))
    await tenant.repeat(sessions.GenerateRequest(session_id="s", prompt="\N{GRINNING FACE}" * 600_000))


@caller("Forces 100,000 characters by regex, and 250 KB by choice", **ONE_AT_A_TIME)
async def forced(tenant):
    await tenant.repeat(complete(200, regex="1{100000}"), complete(200, choices=["lorem ipsum " * 20_000]))


@caller("Opens 500 streams at once")
async def streams(tenant):
    start = tenant.start(complete(64, ignore_eos=True))
    await asyncio.gather(*(tenant.finish(start()) for _ in range(500)))


@caller("Opens 2,000 streams at once, with a quota of 32", max_concurrent_requests=32)
async def burst(tenant):
    start = tenant.start(complete(64, ignore_eos=True))
    await asyncio.gather(*(tenant.finish(start()) for _ in range(2000)))


@caller("Sends four copies at once of schemas with 300 `patternProperties`", max_concurrent_requests=4)
async def schemas(tenant):
    for salt in itertools.count():
        await asyncio.gather(*(tenant.once(complete(8, json_schema=costly_schema(salt))) for _ in range(4)))


@caller("Takes turns in a session of 300,000 messages, forks it and deletes the fork", **ONE_AT_A_TIME)
async def forks(tenant):
    await tenant.repeat(
        sessions.GenerateRequest(session_id="long", prompt="Hi", settings=common.Settings(max_tokens=4)),
        sessions.ForkSessionRequest(session_id="long", new_session_id="fork"),
        sessions.DeleteSessionRequest(session_id="fork"),
    )


@caller("Imports 17 MiB, and deletes it", **ONE_AT_A_TIME)
async def imports(tenant):
    await tenant.repeat(pieces(long_export(520_000), "s"), sessions.DeleteSessionRequest(session_id="s"))


@caller("Appends 4 MB under `drop_oldest`, up to a quota of 100 MB", max_stored_bytes=10**8, **ONE_AT_A_TIME)
async def appends(tenant):
    settings = common.Settings(context_policy=common.CONTEXT_POLICY_DROP_OLDEST)
    messages = [common.Message(role=common.ROLE_USER, text=text) for text in ("lorem ipsum " * 330_000, "Hi")]
    await tenant.once(sessions.CreateSessionRequest(session_id="s", settings=settings))
    await tenant.repeat(sessions.AppendMessagesRequest(session_id="s", messages=messages))


@caller("Opens 20 exports of a 40 MB session, and never reads them")
async def unread_exports(tenant):
    calls = [tenant.start(sessions.ExportSessionRequest(session_id="long"))() for _ in range(20)]
    await asyncio.gather(*(call.code() for call in calls))


@caller("Never reads a reply with `top_logprobs=20`", **ONE_AT_A_TIME)
async def unread_reply(tenant):
    await tenant.start(complete(8000, top_logprobs=20, ignore_eos=True))().code()


@caller("Imports 4 MiB of newlines", **ONE_AT_A_TIME)
async def newlines(tenant):
    await tenant.repeat(pieces(b"warmturn-session 1" + b"\n" * (4 << 20), "s"))


@caller("Embeds 128,000 tokens, with 5,000 a minute", tokens_per_minute=5000, **ONE_AT_A_TIME)
async def embeds(tenant):
    await tenant.repeat(model.EmbedRequest(texts=["1234567890" * 50] * 256))


async def stall(tenant, method, suffix):
    path = await tenant.http.store(LARGE_RESPONSE) + suffix
    await asyncio.gather(*(tenant.http.repeat(1, method, path, reads=False) for _ in range(120)))


@caller("HTTP: opens 120 streams of a response with 4 MB in `user`, and never reads them", **TWO_AT_A_TIME)
async def http_streams(tenant):
    await stall(tenant, "GET", "?stream=true")


@caller("HTTP: cancels such a response 120 times, and never reads the answers", **TWO_AT_A_TIME)
async def http_cancels(tenant):
    await stall(tenant, "POST", "/cancel")


def scored(**more):
    prompt = "The quick brown fox jumps over the lazy dog. " * 90
    return {"model": "m", "prompt": prompt, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 0, **more}


@caller("HTTP: completes 4 KB with `echo`, `logprobs=20` and `n=128`", **TWO_AT_A_TIME)
async def http_echo(tenant):
    await tenant.http.repeat(2, "POST", "completions", scored(), pause=0.1)


@caller("HTTP: streams that completion", **TWO_AT_A_TIME)
async def http_echo_stream(tenant):
    await tenant.http.repeat(2, "POST", "completions", scored(stream=True))


@caller("HTTP: sends eight bodies at once of 4 MB of `[],[],…`", **TWO_AT_A_TIME)
async def http_arrays(tenant):
    await tenant.http.repeat(8, "POST", "chat/completions", many_arrays())


@caller("HTTP: sends eight bodies at once of 4 MB of nested arrays", **TWO_AT_A_TIME)
async def http_nested(tenant):
    await tenant.http.repeat(8, "POST", "chat/completions", many_arrays(100))


@caller("HTTP: sends bodies with as many arrays and numbers as are allowed", **TWO_AT_A_TIME)
async def http_values(tenant):
    await tenant.http.repeat(2, "POST", "chat/completions", {**HI, "messages": [[0] * 7] * 130_000})


@caller("HTTP: sends 100 chats at once with `n=128` and a bad schema, each second", **TWO_AT_A_TIME)
async def http_choices(tenant):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}
    await tenant.http.repeat(100, "POST", "chat/completions", {**HI, "n": 128, "response_format": schema}, pause=1)


@caller(
    "HTTP: starts background responses with 4 MB in `user`, with a quota of 1 MB",
    max_stored_bytes=10**6,
    **TWO_AT_A_TIME,
)
async def http_notes(tenant):
    await tenant.http.repeat(1, "POST", "responses", LARGE_RESPONSE)


@caller("HTTP: counts the tokens of a million digits, by each route that can", **TWO_AT_A_TIME)
async def http_counts(tenant):
    messages = [{"role": "user", "content": "1234567890" * 100_000}]
    bodies = {"/tokenize": {"messages": messages}, "responses/input_tokens": {"input": messages}}
    bodies |= {"messages/count_tokens": {"model": "m", "messages": messages}, "/detokenize": {"tokens": [9] * 10**6}}
    for path, body in itertools.cycle([(path, json.dumps(body).encode()) for path, body in bodies.items()]):
        await asyncio.gather(*(tenant.http.once("POST", path, body) for _ in range(2)))


@caller("HTTP: sends Anthropic's route 15,000 tool calls with their results", **TWO_AT_A_TIME)
async def http_blocks(tenant):
    calls = [{"type": "tool_use", "id": str(number), "name": "f", "input": {}} for number in range(15_000)]
    results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "Ok"} for call in calls]
    messages = [*HI["messages"], {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    await tenant.http.repeat(2, "POST", "messages", {"model": "m", "max_tokens": 4, "messages": messages})


@caller("HTTP: compacts a turn of 5,000 tool calls with 2 MB of results", **TWO_AT_A_TIME)
async def http_compacts(tenant):
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "output": "lorem ipsum " * 33}
    items = [item | {"call_id": str(number)} for number in range(5000) for item in (call, result)]
    body = {"model": "m", "input": [*HI["messages"], *items], "max_output_tokens": 4}
    await tenant.http.repeat(2, "POST", "responses/compact", body)


@caller("HTTP: keeps 1,100 silent connections open, and opens each again a second after it is closed")
async def http_silent(tenant):
    async def keep():
        while True:
            reader, writer = await tenant.http.connect()
            with suppress(ConnectionError), closing(writer):
                await reader.read()
            tenant.outcomes["dropped"] += 1
            await asyncio.sleep(1)

    await asyncio.gather(*(keep() for _ in range(1100)))


async def main(address, base_url, seconds, *names):
    tenants = {name: Tenant(address, base_url, name) for name in names}
    print("ready", flush=True)
    with suppress(TimeoutError):
        async with asyncio.timeout(float(seconds)):
            await asyncio.gather(*(CALLERS[name][2](tenant) for name, tenant in tenants.items()), asyncio.Future())
    for tenant in tenants.values():
        await tenant.channel.close()
    print(json.dumps(sum((tenant.outcomes for tenant in tenants.values()), Counter())))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
