"""The servers under comparison, behind one call: stream a greedy reply of a fixed length."""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from functools import partial

from tests.support.server import Server


@contextmanager
def warmturn_server(checkpoint, scratch, threads):
    with Server(checkpoint, scratch, "--threads", threads) as server:

        def stream_reply(prompt, num_tokens):
            session = server.client.create_session()
            reply = session.generate(prompt, temperature=0, max_tokens=num_tokens, ignore_eos=True).result()
            session.delete()
            return reply.finish.usage.prompt_token_count, len(reply.ids)

        yield stream_reply


@contextmanager
def llama_server(checkpoint, scratch, threads, flash_attention):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [checkpoint, scratch / "q8_0.gguf", port, threads, flash_attention]
    log_path = scratch / f"llama-{port}.log"
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "tests.bench.llama_peer", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 300
        while not _is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"llama-server did not start:\n{log_path.read_text()}")
            time.sleep(0.2)
        yield partial(_stream_llama_reply, port)
    finally:
        process.kill()
        process.wait()


def _is_healthy(port):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _stream_llama_reply(port, prompt, num_tokens):
    request = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": num_tokens,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(request), {"Content-Type": "application/json"})
        events = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    return events[-1]["usage"]["prompt_tokens"], events[-1]["usage"]["completion_tokens"]
