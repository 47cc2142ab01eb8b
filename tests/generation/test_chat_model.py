import json
from datetime import datetime

import pytest

from tests.support.models import END_OF_TEXT, IM_END, REAL_TEMPLATES, TEMPLATE, write_tiny_model
from tests.support.openai_api import connect
from tests.support.server import HTTP
from warmturn_server.errors import RequestError, StartupError
from warmturn_server.frontend.http.fields import FieldReader
from warmturn_server.frontend.http.translation import effort_options
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.generation.settings import Settings
from warmturn_server.models.compiled_model import ModelShape
from warmturn_server.text.messages import Conversation, Message, Role

NOW = datetime(2001, 2, 3)


def chat_model(tmp_path, generation_config=None, vocab_size=288, **options):
    folder = write_tiny_model(tmp_path / "model", **options)
    if generation_config is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return ChatModel(folder, ModelShape(vocab_size, context_length=1000, kv_size=128))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, {"temperature": 0}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        (
            {"temperature": 0.6, "top_p": 0.9, "top_k": 20.0, "min_p": None},
            {"temperature": 0.6, "top_p": 0.9, "top_k": 20},
        ),
        ({"repetition_penalty": 1.1, "max_new_tokens": 5}, {"temperature": 0, "repeat_penalty": 1.1, "max_tokens": 5}),
        ({"stop_strings": "##", "presence_penalty": 1.5}, {"temperature": 0, "stop": ("##",), "presence_penalty": 1.5}),
        ({"num_beams": 1, "typical_p": 1.0, "min_length": 0, "bad_words_ids": None}, {"temperature": 0}),
    ],
)
def test_defaults_come_from_the_generation_config(tmp_path, config, expected):
    assert chat_model(tmp_path, config).defaults == Settings(**{"max_tokens": 1024, **expected})


@pytest.mark.parametrize(
    "config",
    [
        {"top_p": 0},
        {"temperature": "0.7"},
        {"eos_token_id": "2"},
        {"do_sample": "false"},
        {"suppress_tokens": ["a"]},
        {"stop_strings": [""]},
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"typical_p": 0.9},
        {"min_new_tokens": 8},
        {"forced_bos_token_id": 0},
        {"begin_suppress_tokens": [32]},
        {"bad_words_ids": [[1, 2]]},
        {"sequence_bias": [[[1], -2.0]]},
    ],
)
def test_a_bad_or_unsupported_generation_config_is_named(tmp_path, config):
    with pytest.raises(StartupError, match=f"generation_config.json: {next(iter(config))}"):
        chat_model(tmp_path, config)


def test_end_tokens_are_gathered_from_every_file(tmp_path):
    assert chat_model(tmp_path, {"eos_token_id": [7, END_OF_TEXT]}, eos_token_id=9).end_token_ids == {
        7,
        9,
        END_OF_TEXT,
        IM_END,
    }


def test_a_system_prompt_is_prefilled_even_where_the_template_folds_it_into_the_question(tmp_path):
    model = chat_model(tmp_path, template="[INST] {{ messages[0].content }} / {{ messages[1].content }} [/INST]")
    assert bytes(model.prefill_ids(Conversation((Message(Role.SYSTEM, "Be brief."),), NOW))) == b"[INST] Be brief. / "


def test_a_prompt_with_no_tokens_is_an_error(tmp_path):
    with pytest.raises(RequestError, match="has no tokens"):
        chat_model(tmp_path, template="{{ messages[0].content }}").prompt_ids(
            Conversation((Message(Role.USER, ""),), NOW)
        )


def test_a_token_without_weights_never_reaches_the_model(tmp_path):
    with pytest.raises(RequestError, match="no weights for"):
        chat_model(tmp_path, vocab_size=256).prompt_ids(Conversation((Message(Role.USER, "Hi"),), NOW))


def test_a_checkpoint_from_before_generation_configs_has_its_settings_in_its_config(tmp_path):
    assert chat_model(tmp_path, do_sample=True, top_k=7).defaults == Settings(temperature=1, top_k=7, max_tokens=1024)


def test_the_models_own_settings_hold_over_both_apis(serve, tmp_path):
    config = {"suppress_tokens": [ord("a"), 10**6], "bad_words_ids": [[ord("b")]], "max_new_tokens": 5}
    chat_model(tmp_path, config)
    server, bias = serve(*HTTP, model=tmp_path / "model"), {ord("a"): 100, ord("b"): 90, ord("c"): 80}
    assert server.client.complete("Hi", token_bias=bias).result().text == "ccccc"
    with connect(server.base_url) as api:
        reply = api.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}], logit_bias=bias)
    assert reply.choices[0].message.content == "ccccc"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("gptoss", {"minimal": "low", "medium": "medium", "xhigh": "high", "max": "high"}),
        ("{% if reasoning_effort not in ['none', 'high'] %}{{ raise_exception('no') }}{% endif %}", {"low": "high"}),
        ("{{ {'low': 1, 'xhigh': 2}[reasoning_effort] }}", {"medium": "low", "high": "xhigh"}),
    ],
    ids=["gpt-oss", "raises", "a table"],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_knows(tmp_path, template, expected):
    source = template + TEMPLATE if "{" in template else (REAL_TEMPLATES / f"{template}.jinja").read_text()
    model = chat_model(tmp_path, template=source)
    for effort, level in expected.items():
        assert effort_options(model, FieldReader(), "effort", effort) == {"reasoning_effort": level}


def test_a_space_that_the_template_writes_before_replies_is_not_doubled(serve, tmp_path):
    (template := tmp_path / "spaced.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    client, settings = serve("--chat-template", template).client, {"token_bias": {ord(" "): 99}, "max_tokens": 3}
    session = client.create_session(**settings)
    first, second = (session.generate("Hi").result() for _ in range(2))
    assert (first.text, client.complete("Hi", **settings).result().text) == ("  ", "   ")
    assert second.finish.usage.prompt_token_count == 2 * first.finish.usage.prompt_token_count + 3 + 1
