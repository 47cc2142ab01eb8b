"""The limits on a body's JSON, and that decoding it in slices gives what one decoder would."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.heavy import many_arrays
from warmturn_server.frontend.http import json_body
from warmturn_server.frontend.http.errors import HttpError
from warmturn_server.frontend.http.json_body import MAX_DEPTH, JsonBody
from warmturn_server.generation.limits import Limits

TEXTS = st.text('[]{},:"\\ aé\n', max_size=12)
VALUES = st.recursive(
    TEXTS | st.integers(-999, 999) | st.sampled_from([None, True, 0.5]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(TEXTS, inner, max_size=5),
    max_leaves=6,
)
OBJECTS = st.dictionaries(TEXTS, VALUES, max_size=3)


def decode_in_slices(data, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "_SLICE_BYTES", size)
        patch.setattr(json_body, "_SCAN_BYTES", size)
        return JsonBody(bytearray(data), Limits()).decode()


@given(OBJECTS, st.sampled_from([None, 0, 9]))
def test_slices_of_any_size_give_the_same_value_in_the_same_order(value, indent):
    data = b" %s\r\n" % json.dumps(value, indent=indent, ensure_ascii=bool(indent)).encode()
    for size in (1, 2, 7, 30):
        assert json.dumps(decode_in_slices(data, size)) == json.dumps(value)


@given(OBJECTS, st.integers(0, 999), st.sampled_from([b"", *(bytes([code]) for code in b'[]{},:"\\ 1\xff')]))
def test_a_damaged_body_is_refused_exactly_if_it_is_no_json(value, position, replacement):
    data = bytearray(json.dumps(value).encode())
    for at in range(position % len(data), len(data), 7):
        damaged = data[:at] + replacement + data[at + 1 :]
        try:
            expected = json.loads(damaged.decode())
        except ValueError:
            with pytest.raises(HttpError, match="not a usable JSON object"):
                decode_in_slices(damaged, 9)
        else:
            assert decode_in_slices(damaged, 9) == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b'{"a": [1, 2], "b": 0, "a": [3]}', {"a": [3], "b": 0}), (b'{"a": [        ], "b": {    }}', {"a": [], "b": {}})],
)
def test_repeated_keys_and_spacious_empty_values(data, expected):
    assert decode_in_slices(data, 2) == expected


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (many_arrays(), 413, "more than 131072 arrays and objects"),
        (many_arrays(100), 413, "more than 131072 arrays and objects"),
        (many_arrays(1000), 400, "nested more than 128 deep"),
        (b'{"a":' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}", 400, "nested more than 128 deep"),
        (b'{"a":[' + b"1," * 2_000_000 + b"1]}", 413, "more than 1048576 keys and values"),
    ],
    ids=["flat", "nested", "deep", "small and deep", "numbers"],
)
def test_costly_json_is_refused_before_any_of_it_is_decoded(data, status, words):
    with pytest.raises(HttpError, match=words) as raised:
        JsonBody(data, Limits())
    assert raised.value.status == status


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": [list(range(1000, 7000))] * 128},
        {"messages": [{"role": "user", "content": "Hi"}] * 130_000},
        {"input": '[{,:\\"' * 500_000},
    ],
    ids=["token ids", "messages", "text that looks like JSON"],
)
def test_ordinary_bodies_of_the_largest_size_are_within_the_limits(value):
    data = json.dumps(value, separators=(",", ":")).encode()
    assert 3_500_000 < len(data) < Limits.max_message_size
    assert JsonBody(data, Limits()).decode() == value
