"""Prompts that are tokenized in remembered parts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from tests.support.models import sentencepiece_tokenizer
from warmturn_server.text import token_cache
from warmturn_server.text.token_cache import TokenCache
from warmturn_server.text.tokenizer import Tokenizer, TooManyTokensError
from warmturn_server.util.fair_pool import FairPool

CONTROLS = {"<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<w>": {"single_word": True}, "<p>": {}}
TEXT = st.text(st.sampled_from("a bé\n"), max_size=5)


@pytest.fixture(scope="module", params=["metaspace", "prepend"])
def tokenizer(request):
    inner = sentencepiece_tokenizer(request.param)
    inner.add_special_tokens([AddedToken(text, **flags) for text, flags in CONTROLS.items()])
    return Tokenizer(json.loads(inner.to_str()))


@given(first=TEXT, rest=st.lists(st.tuples(st.sampled_from(list(CONTROLS)), TEXT), max_size=8))
def test_the_parts_give_the_tokens_of_the_whole(tokenizer, first, rest):
    pieces, cache = [first, *(piece for pair in rest for piece in pair)], TokenCache(tokenizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_cache, "_LEAST_CHARACTERS", 6)
        assert cache.encode(pieces) == cache.encode(pieces) == tokenizer.encode(pieces)


def test_only_what_is_new_to_a_tenant_is_tokenized(tokenizer, monkeypatch):
    cache, seen, encode, pool = TokenCache(tokenizer), [], tokenizer.encode, FairPool(2, "test")
    monkeypatch.setattr(tokenizer, "encode", lambda pieces, most: seen.append(len("".join(pieces))) or encode(pieces))

    def characters_tokenized(tenant, count, owner=""):
        seen.clear()
        pieces = [piece for number in range(count) for piece in (f"{number:a<2000}", "<p>")]
        pool.submit(tenant, lambda: cache.encode([*pieces, "b"], owner=owner)).result()
        return round(sum(seen), -3)

    assert [characters_tokenized(*own) for own in (("a", 9), ("a", 10), ("b", 10))] == [18_000, 2000, 20_000]
    assert [characters_tokenized("c", *own) for own in ((3, "s"), (2, "t"))] == [6000, 0]
    cache.forget("s")
    assert (cache.owners(), characters_tokenized("c", 3, "t")) == (["t"], 2000)
    monkeypatch.setattr(token_cache, "_KEPT_SECONDS", 0)
    cache.expire()
    assert characters_tokenized("a", 1) == 2000
    with pytest.raises(TooManyTokensError):
        cache.encode(["a" * 2000, "<p>", "b"], 10)
