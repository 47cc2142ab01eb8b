"""The servers under comparison, behind the same two calls. Replies are greedy, and of a fixed length."""

import http.client
import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from tests.support.exports import EXPORTERS, export
from tests.support.logits import reference_tokenizer
from tests.support.programs import ROOT, eventually, free_port
from tests.support.server import Server

NATIVE_SERVER = ROOT / "build/native-peer/out/bin/llama-server"


class Streamed(NamedTuple):
    """Seconds from the request."""

    first: float
    last: float
    num_tokens: int
    num_cached: int | None  # None if the contender does not say

    @property
    def decode_rate(self):
        return (self.num_tokens - 1) / (self.last - self.first)


class Warmturn:
    def __init__(self, server):
        self.client = server.client

    def complete(self, token_ids, num_tokens):
        start = time.perf_counter()
        turn = self.client.complete(token_ids, temperature=0, max_tokens=num_tokens, ignore_eos=True)
        times = [time.perf_counter() - start for _ in turn]
        return Streamed(times[0], times[-1], len(turn.result().ids), turn.finish.usage.cached_token_count)

    def converse(self, system_prompt, messages, num_tokens):
        session = self.client.create_session(system_prompt=system_prompt, temperature=0, ignore_eos=True)
        counts = [len(session.generate(message, max_tokens=num_tokens).result().ids) for message in messages]
        session.delete()
        return counts


class LlamaServer:
    def __init__(self, port):
        self._port = port

    def complete(self, token_ids, num_tokens):
        start = time.perf_counter()
        events = [
            (time.perf_counter() - start, e) for e in self.post("/completion", prompt=token_ids, n_predict=num_tokens)
        ]
        timings = events[-1][1]["timings"]
        return Streamed(events[0][0], events[-1][0], timings["predicted_n"], timings["cache_n"])

    def converse(self, system_prompt, messages, num_tokens):
        history, counts = [{"role": "system", "content": system_prompt}], []
        for message in messages:
            history.append({"role": "user", "content": message})
            events = list(self.post("/v1/chat/completions", messages=history, max_tokens=num_tokens))
            text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
            history.append({"role": "assistant", "content": text})
            counts.append(events[-1]["timings"]["predicted_n"])
        return counts

    def is_healthy(self):
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=5)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200

    def post(self, path, **request):
        request |= {"temperature": 0, "ignore_eos": True, "stream": True, "cache_prompt": True}
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=900)) as connection:
            connection.request("POST", path, json.dumps(request), {"Content-Type": "application/json"})
            yield from (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))


class Genai:
    """A library and no server, so it is spared the network."""

    def __init__(self, process):
        self._process = process

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def complete(self, token_ids, num_tokens):
        return Streamed(*self.ask(token_ids=token_ids, num_tokens=num_tokens), 0)


class OpenVino:
    """Also a library. It is given token ids, so its conversations are rendered here."""

    def __init__(self, process, tokenizer):
        self._process, self._tokenizer = process, tokenizer
        self._numbers, self._answers, self._lock = itertools.count(), {}, threading.Lock()
        threading.Thread(target=self._read_answers, daemon=True).start()

    def complete(self, token_ids, num_tokens):
        first, last, reply = self._ask(token_ids, num_tokens)
        return Streamed(first, last, len(reply), None)

    def converse(self, system_prompt, messages, num_tokens):
        history, counts = [{"role": "system", "content": system_prompt}], []
        for message in messages:
            history.append({"role": "user", "content": message})
            with self._lock:
                prompt = chat_ids(self._tokenizer, history)
            *_, reply = self._ask(prompt, num_tokens)
            history.append({"role": "assistant", "content": self._tokenizer.decode(reply)})
            counts.append(len(reply))
        return counts

    def _ask(self, token_ids, num_tokens):
        with self._lock:
            answer = self._answers[number := next(self._numbers)] = Future()
            request = {"id": number, "token_ids": token_ids, "num_tokens": num_tokens}
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return answer.result()

    def _read_answers(self):
        for line in self._process.stdout:
            if re.match(r"\[\d+, ", line):  # the library prints its progress there too
                number, *answer = json.loads(line)
                self._answers.pop(number).set_result(answer)
        for answer in self._answers.values():
            answer.set_exception(RuntimeError("OpenVINO has ended"))


def chat_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@contextmanager
def warmturn_server(checkpoint, scratch, threads, *options, env=None):
    with Server(checkpoint, scratch, "--threads", threads, *options, env=env) as server:
        yield Warmturn(server)


@contextmanager
def llama_server(weights, threads, flash_attention, num_slots, *native_options, is_native):
    peer = LlamaServer(port := free_port())
    command = [sys.executable, "-m", "tests.bench.llama_peer", weights, port, threads, num_slots, flash_attention]
    if is_native:
        command = [NATIVE_SERVER, "--model", weights, "--host", "127.0.0.1", "--port", port, "--threads", threads]
        command += ["--parallel", num_slots, "--ctx-size", num_slots * 4096, "--flash-attn", flash_attention]
        command += native_options
    with (log_path := weights.with_name(f"llama-{port}.log")).open("w") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
    try:
        eventually(lambda: process.poll() is not None or peer.is_healthy(), 300)
        if process.poll() is not None:
            raise RuntimeError(f"llama-server did not start:\n{log_path.read_text()}")
        yield peer
    finally:
        process.kill()
        process.wait()


@contextmanager
def genai(checkpoint, folder, threads):
    command = [
        sys.executable,
        "-m",
        "tests.bench.genai_peer",
        export("genai", checkpoint, folder, "int4"),
        str(threads),
    ]
    env = os.environ | {"PYTHONPATH": str(EXPORTERS / "genai"), "ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Genai(process)


@contextmanager
def openvino(weights, checkpoint, threads):
    command = [sys.executable, "-m", "tests.bench.openvino_peer", weights, str(threads)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "build/openvino")}
    env |= {"ONEDNN_MAX_CPU_ISA": "AVX2"} if os.environ.get("WARMTURN_CPU_VECTORS") == "avx2" else {}
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield OpenVino(process, reference_tokenizer(checkpoint))
        finally:
            process.kill()
