"""Long text is tokenized in windows, which must change nothing but the cost."""

import json
import random
import re

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, normalizers, pre_tokenizers

from tests.support.programs import ROOT
from warmturn_server.errors import RequestError
from warmturn_server.text.tokenizer import Tokenizer, TooManyTokensError, _longest_of

PROSE = (ROOT / "tests/support/prose.txt").read_text()
RUNS = [
    "1234567890",
    "7",
    " ",
    "\n",
    " \n",
    "a",
    "ab",
    "=",
    "-",
    "\N{GRINNING FACE}",
    "漢字",
    "e\u0301",
    "'s",
    "\t ",
    ".",
]
# Digits go in threes from the start of their run, as in Llama 3.
GROUPED_DIGITS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def long_texts(count):
    for dice in map(random.Random, range(count)):
        parts = [
            dice.choice(RUNS) * dice.choice([1, 7, 300, 1001, 9000])
            + PROSE[dice.randrange(999) :][: dice.randrange(999)]
            for _ in range(25)
        ]
        yield "".join(parts)


def assert_equals_whole(inner, ours, request):
    for text in long_texts(60 if request.config.getoption("--full") else 4):
        parts = list(ours.encode_in_parts([text]))
        assert len(parts) > 1
        assert [token for part in parts for token in part] == inner.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("variant", ["as it is", "NFC and grouped digits"])
def test_windows_give_the_tokens_of_the_whole_text(real_model, variant, request):
    inner = tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))
    if variant != "as it is":
        inner.normalizer = normalizers.NFC()
        bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(GROUPED_DIGITS), "isolated"), bytes_only]
        )
        definition = json.loads(inner.to_str())
        model = definition["model"]
        first = inner.get_vocab_size()
        model["vocab"] |= {"12": first, "77": first + 1, "777": first + 2}
        model["merges"] += [["1", "2"], ["7", "7"], ["77", "7"]]
        inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    assert_equals_whole(inner, Tokenizer(json.loads(inner.to_str())), request)


def test_the_same_with_sentencepiece(sentencepiece, request):
    assert_equals_whole(*sentencepiece, request)


def test_text_that_cannot_fit_is_refused_before_it_is_all_tokenized(smol):
    text = "\N{GRINNING FACE}" * 600_000
    with pytest.raises(TooManyTokensError) as raised:
        smol.encode([text], most=8192)
    assert 8192 < raised.value.count < 30_000


def test_a_run_that_cannot_be_split_is_refused(real_model):
    """Normalizing sorts a stack of accents, so its first token depends on its last character."""
    definition = json.loads((real_model / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFC"}}
    with pytest.raises(RequestError, match="a run of over 131072 characters"):
        Tokenizer(definition).encode(["a" + "\u0301\u0316" * 400_000])


@given(st.sets(st.text("<a|.", min_size=1, max_size=4), max_size=8), st.text("<a|.", max_size=12))
def test_control_tokens_are_found_longest_first_by_a_pattern_that_shares_their_prefixes(spellings, text):
    plain = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    assert re.findall(_longest_of(sorted(spellings)) or "(?!)", text) == re.findall(plain or "(?!)", text)
    assert _longest_of(sorted(f"<unused{n}>" for n in range(100))).count("unused") == 1
