"""An agent's 30 turns in each HTTP dialect. It sends its whole history each time, which grows by 1,000 tokens.

The model has Granite 4's tokenizer and template, and one narrow layer. The host's time is the turn's, less the time
inside ONNX Runtime.
"""

import http.client
import json
import random
import shutil
import statistics
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.metrics import metric
from tests.support.models import write_tiny_model
from tests.support.programs import free_port
from tests.support.server import HTTP, Server
from warmturn_server.models import hub

LEAST_CACHED, MOST_GROWTH = 0.95, 3
NUM_TURNS, WORDS_IN_A_RESULT, REPLY_TOKENS = 30, 860, 4
WORDS = (Path(__file__).parents[1] / "support/prose.txt").read_text().split()
TOOL = {"name": "read", "description": "Reads a file."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def chat_completions(question, steps):
    messages = [{"role": "user", "content": question}]
    for call_id, arguments, result in steps:
        call = {"id": call_id, "type": "function", "function": {"name": "read", "arguments": json.dumps(arguments)}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": call_id, "content": result}]
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    return "chat/completions", {"messages": messages, "tools": tools, "max_tokens": REPLY_TOKENS}


def responses(question, steps):
    items = [{"role": "user", "content": question}]
    for call_id, arguments, result in steps:
        items += [{"type": "function_call", "call_id": call_id, "name": "read", "arguments": json.dumps(arguments)}]
        items += [{"type": "function_call_output", "call_id": call_id, "output": result}]
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
    return "responses", {"input": items, "tools": tools, "max_output_tokens": REPLY_TOKENS, "store": False}


def stored_responses(question, steps):
    path, body = responses(question, steps)
    return path, body | {"store": True}


def anthropic(question, steps):
    messages = [{"role": "user", "content": question}]
    for call_id, arguments, result in steps:
        call = {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}
        messages += [{"role": "assistant", "content": [call]}]
        messages += [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}]
    return "messages", {"messages": messages, "tools": [TOOL | {"input_schema": SCHEMA}], "max_tokens": REPLY_TOKENS}


DIALECTS = {
    "Chat Completions": chat_completions,
    "Responses": responses,
    "Responses, stored": stored_responses,
    "Messages": anthropic,
}


def counts(usage):
    """Returns the tokens of the prompt, and those of them that were cached."""
    if "cache_read_input_tokens" in usage:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


def run_agent(server, metrics, dialect, seed):
    """Yields each turn's tokens, its cached tokens, and the host's milliseconds."""
    words, steps = random.Random(seed), []
    with closing(http.client.HTTPConnection(urlsplit(server.base_url).netloc, timeout=900)) as connection:
        for number in range(NUM_TURNS):
            result = " ".join(words.choices(WORDS, k=WORDS_IN_A_RESULT))
            steps.append((f"call_{number}", {"path": f"{number}.txt"}, result))
            path, body = dialect(f"Read the files of {seed}.", steps)
            data, before = json.dumps({"model": "m", **body}), metric(metrics, "runtime_seconds_total")
            started_at = time.perf_counter()
            connection.request("POST", f"/v1/{path}", data)
            answer = connection.getresponse().read()
            seconds = time.perf_counter() - started_at
            time.sleep(0.25)  # for the engine's counters to arrive
            in_runtime = metric(metrics, "runtime_seconds_total") - before
            yield *counts(json.loads(answer)["usage"]), 1e3 * (seconds - in_runtime)


def measure(checkpoint, scratch, options):
    """Prints a table, and returns whether the targets are met."""
    granite, metrics, met = hub.locate("ibm-granite/granite-4.0-350m").folder, f"127.0.0.1:{free_port()}", True
    model = write_tiny_model(scratch / "narrow", vocab_size=100_352, num_hidden_layers=1, eos_token_id=100_257)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(granite / name, model / name)
    print(f"\n| Dialect | Least cached | Tokens | Host, ms | Tokens | Host, ms | Ratio |\n{'|---' * 7}|")
    with Server(model, scratch, *HTTP, "--threads", options.threads, "--metrics-listen", metrics) as server:
        for name, dialect in DIALECTS.items():
            runs = [list(run_agent(server, metrics, dialect, f"{name} {seed}")) for seed in range(options.rounds)]
            cached = min(run[at + 1][1] / run[at][0] for run in runs for at in range(NUM_TURNS - 1))
            (few, short), (many, long) = (
                [statistics.median(turn[column] for run in runs for turn in run[turns]) for column in (0, 2)]
                for turns in (slice(1, 4), slice(-3, None))
            )
            print(f"| {name} | {cached:.1%} | {few:,} | {short:.1f} | {many:,} | {long:.1f} | {long / short:.2f} |")
            met &= cached >= LEAST_CACHED and long < MOST_GROWTH * short
    return met
