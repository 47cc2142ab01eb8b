"""No field that would change an answer is dropped, and an item keeps its id."""

import pytest

from tests.support.openai_api import LETTERS, error_of

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}


def test_a_schema_beside_json_object_is_enforced(api):
    form = {"type": "json_object", "schema": {"const": {"a": 1}}}
    assert (
        api.chat.completions.create(model="m", messages=HI, response_format=form).choices[0].message.content
        == '{"a": 1}'
    )
    assert api.responses.create(model="m", input="Hi", text={"format": form}, store=False).output_text == '{"a": 1}'


def test_an_empty_object_that_turns_a_feature_on_is_refused(api):
    refusal = error_of(api.chat.completions.create, model="m", messages=HI, web_search_options={})
    assert refusal == (400, "unsupported_parameter", "web_search_options")


@pytest.mark.parametrize(
    ("given", "code", "param"),
    [
        ({"reasoning": {"mode": "pro"}}, "unsupported_value", "reasoning.mode"),
        ({"reasoning": {"context": "all_turns"}}, "unsupported_value", "reasoning.context"),
        ({"reasoning": {"budget": 5}}, "unsupported_parameter", "reasoning.budget"),
        ({"reasoning": {"efort": "low"}}, "unsupported_parameter", "reasoning.efort"),
        ({"tools": [TOOL | {"allowed_callers": ["programmatic"]}]}, "unsupported_value", "tools[0].allowed_callers"),
    ],
)
def test_a_nested_field_is_refused_by_name(api, given, code, param):
    assert error_of(api.responses.create, model="m", input="Hi", **given) == (400, code, param)


def test_the_values_that_ask_for_nothing_are_taken(api):
    unused = {"reasoning": {"mode": "standard", "context": "auto", "summary": "auto"}, "text": {"verbosity": "medium"}}
    assert api.responses.create(model="m", input="Hi", max_output_tokens=2, extra_body=LETTERS, **unused).output_text


def test_a_call_that_breaks_its_schema_is_an_error(scripted):
    api, scripts = scripted
    request = {"model": "m", "input": "Hi", "tools": [TOOL], "extra_body": scripts["calls wrongly"]}
    assert error_of(api.responses.create, **request) == (400, "schema_violated", "tools[0].parameters")
    assert [event.type for event in api.responses.create(stream=True, **request)][-1] == "response.failed"


def test_items_keep_the_ids_that_were_given_out(scripted):
    api, scripts = scripted
    own = {"conversation_id": api.conversations.create().id}
    request = {"model": "m", "input": "Hi", "tools": [TOOL], "extra_body": scripts["calls and goes on"]}
    first, a, b, c, last = api.responses.create(conversation=own["conversation_id"], **request).output
    assert api.conversations.items.retrieve(last.id, **own).id == first.id
    api.conversations.items.delete(a.id, **own)
    assert error_of(api.conversations.items.delete, a.id, **own)[0] == 404
    assert api.conversations.items.retrieve(b.id, **own).arguments == b.arguments
    api.conversations.items.delete(b.id, **own)
    calls = [item for item in api.conversations.items.list(**own) if item.type == "function_call"]
    assert [(item.id, item.arguments) for item in calls] == [(c.id, '{"x": 6}')]
