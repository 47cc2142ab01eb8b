"""/v1/embeddings through the openai SDK, against what gRPC gives."""

import numpy as np
import pytest


def test_embeddings_as_floats_and_base64(api, client):
    expected = np.array([client.embed(text, normalize=True) for text in ("One", "Two")])
    for request in ({"input": ["One", "Two"]}, {"input": [list(b"One"), list(b"Two")], "encoding_format": "float"}):
        lenient = api.with_options()
        lenient._strict_response_validation = "encoding_format" in request  # its type for base64 is a list too
        result = lenient.embeddings.create(model="m", **request)
        assert np.array([own.embedding for own in result.data]) == pytest.approx(expected, abs=1e-6)
        assert ([own.index for own in result.data], result.usage.total_tokens) == ([0, 1], 6)
