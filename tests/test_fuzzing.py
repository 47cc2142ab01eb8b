"""Feeds mutated inputs to the parsers that we wrote: a few hundred in CI, and ten minutes' worth with --full."""

import hashlib
import itertools
import json
import random
import re
import time
import zlib
from collections import Counter
from contextlib import closing, suppress

import numpy as np
import pytest

import warmturn
from tests.support.models import letters_only, write_model_for_template
from tests.text.test_reply import FORMATS, FRAGMENTS, parsed
from warmturn import Message, Tool, ToolCall
from warmturn_server.kv_cache.snapshot import CorruptSnapshotError, ForeignSnapshotError, Snapshot, SnapshotFormat
from warmturn_server.kv_cache.tiers.folder import CacheFolder
from warmturn_server.kv_cache.tiers.manifest import Manifest
from warmturn_server.runtime.prompt import Prompt
from warmturn_server.text import json_text, messages

ODD_VALUES = [
    *(b"null", b"true", b"0", b"-1", b"1", b"17", b"1e999", b"1e-320", b"0.5", b"NaN", b"4294967296", b"9" * 30),
    *(b'""', b'"\\ud800"', b'"\\u0000"', b'"tool"', b'"system"', b'"{}"', b'"../x"', b'"9999-12-31T23:59:59-23:00"'),
    *(b"[]", b"{}", b"[[]]", b'[""]', b"[-1]", b'{"-1":1}', b"[" * 2000, b'"' + b"x" * 5000 + b'"'),
]
JSON_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"|-?[\d.]+|true|false|\[[^][]*\]|\{[^{}]*\}')


def mutated(dice, data):
    """Makes a few changes, most of them to whole JSON values so that the input gets past the first checks."""
    for _ in range(dice.choice([1, 1, 1, 2, 4])):
        start = dice.randrange(len(data) + 1)
        end, other = start + dice.choice([0, 1, 1, 4, 40]), dice.randrange(len(data) + 1)
        new = dice.choice([b"", dice.randbytes(end - start), data[other : other + 40], b"\n"])
        if dice.random() < 0.7 and (values := list(JSON_VALUE.finditer(data, dice.choice([0, start])))):
            (start, end), new = dice.choice(values).span(), dice.choice([*ODD_VALUES, dice.choice(values)[0]])
        data = data[:start] + new + data[end:]
    return data


@pytest.fixture(params=[0, pytest.param(600, marks=pytest.mark.full)], ids=["short", "ten-minutes"])
def cases(request):
    """Gives a seeded generator for each case. A failure's output ends with its number."""

    def generate(least):
        ends_at = time.monotonic() + request.param
        for number in itertools.takewhile(lambda n: n < least or time.monotonic() < ends_at, itertools.count()):
            request.node.last_case = number
            yield random.Random(number)

    yield generate
    print(f"\n{request.node.name}: cases 0 to {request.node.last_case}")


@pytest.mark.integration
def test_export_files(cases, serve, tmp_path):
    server, outcomes = serve(model=write_model_for_template(tmp_path / "model", "qwen3")), Counter()
    history = [
        Message("user", 'Één "zin"'),
        Message("assistant", "", tool_calls=[ToolCall("f", {"x": [1]}, "c1")], reasoning="Hm"),
        Message("tool", "42", tool_call_id="c1"),
    ]
    settings = {"temperature": 0.5, "top_k": 3, "seed": 1, "stop": ["x"], "token_bias": {5: 1}, "repeat_window": 8}
    original = server.client.create_session(
        system_prompt="Be brief.",
        messages=history,
        tools=[Tool("f", "Does it.", {"type": "object"})],
        ttl=99,
        context_policy="drop_oldest",
        template_options={"enable_thinking": False},
        **settings,
    )
    export = original.export()
    original.delete()
    lines = export[: export.rindex(b"sha256 ")]
    for dice in cases(500):
        text = mutated(dice, lines)
        data = text + b"sha256 %s\n" % hashlib.sha256(text).hexdigest().encode()
        try:
            session = server.client.import_session(mutated(dice, data) if dice.random() < 0.1 else data, session_id="s")
        except warmturn.InvalidFieldError:
            outcomes["refused"] += 1
            assert not list(server.client.list_sessions())
            continue
        outcomes["taken"] += 1
        with suppress(warmturn.SessionNotFoundError):  # its ttl may be a moment
            copy = server.client.import_session(session.export(), session_id="copy")
            try:
                assert list(copy.messages()) == list(session.messages())
                session.info()
                with suppress(warmturn.InvalidFieldError, warmturn.TemplateRejectedError):
                    session.generate("Hi", max_tokens=2).result()
            finally:
                copy.delete()
            session.delete()
    assert min(outcomes["refused"], outcomes["taken"]) > 20
    assert "Traceback" not in server.log


@pytest.mark.integration
def test_cache_files(cases, serve, families):
    """An export ends with a cache file. The model has convolution states as well as blocks."""
    server, outcomes = serve("--precision", "fp32", model=families["lfm2"]), Counter()
    session = server.client.create_session(messages=[Message("user", "Hello there")], **letters_only(3))
    transcript, first_line, rest = session.export(include_cache=True).partition(b"warmturn-cache 1\n")
    end, expected = 4 + int.from_bytes(rest[:4]), session.generate().result().ids
    for dice in cases(300):
        header, tensors, is_resealed = rest[4:end], rest[end:-4], dice.random() < 0.8
        if dice.random() < 0.8:
            header = mutated(dice, header)
        else:
            start = dice.randrange(len(tensors))
            tensors = tensors[:start] + dice.randbytes(dice.choice([0, 64, 64])) + tensors[start + 64 :]
        body = first_line + len(header).to_bytes(4) + header + tensors
        cache = body + (zlib.crc32(body).to_bytes(4) if is_resealed else rest[-4:])
        session = server.client.import_session(transcript + cache, session_id="s")
        outcomes[miss := session.imported.cache_miss] += 1
        assert is_resealed or miss or cache == first_line + rest
        if miss:
            assert session.generate().result().ids == expected
        else:
            with suppress(warmturn.InternalError):  # forged numbers may overflow, which fails that turn alone
                session.generate().result()
        session.delete()
    assert min(outcomes[miss] for miss in ("corrupt", "foreign", None)) > 3
    assert "Traceback" not in server.log


def test_manifests(cases, tmp_path):
    """The disk tier starts on any manifest, and either reads what was saved or refuses it."""
    saved_as, outcomes = SnapshotFormat("model", 16, 8, any), Counter()
    manifest = Manifest.of(saved_as, "0" * 32, Prompt([*range(70)]), ())
    snapshot = Snapshot(manifest.prompt, {0: np.ones((4, 8), np.uint8), 1: np.ones((1, 8), np.uint8)})
    first_line, _, body = manifest.encode()[:-4].partition(b"\n")
    for dice in cases(300):
        with closing(CacheFolder(tmp_path, 1 << 20, saved_as)) as disk:
            disk.write("key", manifest, snapshot)
        data = first_line + b"\n" + (mutated(dice, body) if dice.random() < 0.9 else body)
        (disk.path / "key.kv").write_bytes(data + zlib.crc32(data).to_bytes(4))
        with closing(CacheFolder(tmp_path, 1 << 20, saved_as)) as disk:
            try:
                np.testing.assert_equal(vars(disk.read("key", manifest.prompt, 0)), vars(snapshot))
                outcomes[None] += 1
            except (CorruptSnapshotError, ForeignSnapshotError) as error:
                outcomes[type(error)] += 1
            disk.remove("key")
        assert not list(disk.path.iterdir())
    assert min(outcomes[None], outcomes[CorruptSnapshotError]) > 3


def test_replies(cases):
    call, num_calls = messages.ToolCall("f", '{"x": [1, "a\\n", {"b": null}], "y": true}'), 0
    for dice in cases(3000):
        syntax = dice.choice(FORMATS)
        parts = dice.choices([*FRAGMENTS, *["".join(syntax.write([call]))] * len(FRAGMENTS)], k=dice.randint(1, 4))
        text = mutated(dice, "".join(parts).encode()).decode(errors="replace")
        flags = ("separates_reasoning", "starts_in_reasoning", "is_constrained")
        options = {flag: dice.random() < 0.25 for flag in flags}
        whole = parsed([text], syntax, **options)
        cuts = sorted(dice.randrange(len(text) + 1) for _ in range(dice.choice([1, 5, 40])))
        assert parsed([text[a:b] for a, b in itertools.pairwise([0, *cuts, None])], syntax, **options) == whole
        calls = [part for part in whole if isinstance(part, messages.ToolCall)]
        num_calls += len(calls)
        for found in calls:  # what is stored must pass the checks on a caller's own messages
            assert json_text.read_object("arguments", found.arguments) == json.loads(found.arguments.encode())
        if not calls and not options["separates_reasoning"]:
            assert "".join(whole) == text
    assert num_calls > 300
