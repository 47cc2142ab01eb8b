"""The openai SDK, set to validate every response and event against its own types."""

import openai
import pytest

# Under it, the tiny model writes one lowercase letter for each token, and never ends by itself.
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(ord("a"), ord("z") + 1)), 50)}


def connect(base_url, api_key="unused", **options):
    return openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0, _strict_response_validation=True, **options)


def error_of(call, *arguments, **keywords):
    """Returns the status, code and param of a call that must fail."""
    with pytest.raises(openai.APIStatusError) as refusal:
        call(*arguments, **keywords)
    assert refusal.value.body.keys() == {"message", "type", "param", "code"}
    return refusal.value.status_code, refusal.value.code, refusal.value.param
