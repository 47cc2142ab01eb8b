"""Models with no chat template: raw sessions, and --chat-template."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import processors

import warmturn
from tests.support.models import letters_only, sentencepiece_tokenizer, write_tiny_model
from tests.support.server import Server, run_server_command
from warmturn import Message


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("models") / "base", template=None)


@pytest.fixture(scope="module")
def server(base_model, data_dir):
    with Server(base_model, data_dir, "--precision", "fp32") as server:
        yield server


def prompt_length(session, prompt="", **options):
    return session.generate(prompt, **letters_only(4), **options).result().finish.usage.prompt_token_count


def test_a_chat_session_is_refused_with_both_ways_out(server):
    assert "has no chat template" in server.log
    with pytest.raises(warmturn.NoChatTemplateError, match=r"raw session.*--chat-template"):
        server.client.create_session()


def test_texts_are_joined_and_nothing_is_added(server):
    session = server.client.create_session(system_prompt="ab", messages=[Message("assistant", "c")], raw=True)
    first = session.generate("d<|im_end|>", **letters_only(4)).result()
    assert (first.finish.usage.prompt_token_count, first.finish.usage.cached_token_count) == (14, 3)
    whole = server.client.create_session(raw=True).generate("abcd<|im_end|>", **letters_only(8)).result()
    assert first.text + session.generate(**letters_only(4)).result().text == whole.text
    assert session.clear().raw
    assert prompt_length(session) == 2
    assert session.update(system_prompt="").raw
    with pytest.raises(warmturn.InvalidFieldError, match="no tokens to continue"):
        prompt_length(session)


def test_raw_leaves_out_a_template_that_the_model_has(client, shared_server):
    async def create():
        async with warmturn.AsyncClient(shared_server.address) as other:
            return (await other.create_session(raw=True)).id

    assert prompt_length(client.session(asyncio.run(create())), "Hi") == 2
    assert not client.create_session().info().raw


def test_sentencepiece_gets_its_start_token_and_keeps_the_replys_space(serve, tmp_path):
    folder, tokenizer = write_tiny_model(tmp_path / "model", template=None), sentencepiece_tokenizer("metaspace")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    session = serve(model=folder).client.create_session(raw=True, token_bias={tokenizer.token_to_id("▁a"): 100})
    replies = [session.generate(prompt, max_tokens=2).result() for prompt in ("a", "")]
    assert [(reply.text, reply.finish.usage.prompt_token_count) for reply in replies] == [(" a a", 2), (" a a", 4)]
    assert replies[1].finish.usage.cached_token_count == 3


def test_the_command_line(server):
    def generate(*arguments):
        command = [Path(sys.executable).with_name("warmturn"), "generate", "--address", server.address, "--stats"]
        return subprocess.run([*command, "--max-tokens", "1", *arguments], capture_output=True, text=True).stderr

    assert "--raw" in generate("Hi")
    assert "0 of 2 prompt tokens" in generate("--raw", "--session", "kept", "Hi")
    assert "prompt tokens cached" in generate("--session", "kept", "Hi")
    assert "prompt tokens cached" in generate("--raw", "--session", "kept", "")


TEMPLATE = "{% for message in messages %}\r\n<|im_start|>{{ message.content }}{% endfor %}\r\n"


@pytest.mark.parametrize(
    ("name", "content"), [("t.jinja", "\ufeff" + TEMPLATE), ("t.json", json.dumps({"chat_template": TEMPLATE}))]
)
def test_a_template_from_a_file_fills_in_or_overrides(serve, base_model, tiny_model, tmp_path, name, content):
    (tmp_path / name).write_text(content, newline="")
    model = base_model if name.endswith("jinja") else tiny_model
    assert prompt_length(serve("--chat-template", tmp_path / name, model=model).client.create_session(), "Hi") == 3


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot read"), ("chatml", "holds no Jinja chat template"), ("{{ }", "on line 1")]
)
def test_a_bad_template_file_stops_the_start(base_model, tmp_path, content, cause):
    if content:
        (tmp_path / "t.jinja").write_text(content)
    options = ["--model", base_model, "--data-dir", tmp_path, "--chat-template", tmp_path / "t.jinja"]
    result = run_server_command("serve", "--listen", "127.0.0.1:0", *options)
    assert result.returncode == 1
    assert cause in result.stderr
