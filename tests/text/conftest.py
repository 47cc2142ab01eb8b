import json

import pytest

from tests.support.models import sentencepiece_tokenizer
from warmturn_server.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def smol(real_model):
    return Tokenizer.read(real_model)


@pytest.fixture(scope="session", params=["metaspace", "prepend"])
def sentencepiece(request):
    """Returns the library's tokenizer and ours."""
    inner = sentencepiece_tokenizer(request.param)
    return inner, Tokenizer(json.loads(inner.to_str()))
