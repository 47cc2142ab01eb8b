import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.text.detokenizer import Detokenizer, StopFilter


@pytest.fixture(scope="module")
def library(real_model):
    return tokenizers.Tokenizer.from_file(str(real_model / "tokenizer.json"))


def pieces(tokenizer, ids):
    stream = Detokenizer(tokenizer)
    return ["".join(parts) for parts in (*map(stream.push, ids), stream.flush())]


def filtered(stops, parts):
    stop_filter, sent = StopFilter(stops), []
    for part in parts:
        sent.append(stop_filter.push(part))
        if stop_filter.stopped:
            return sent
    return [*sent, stop_filter.flush()]


def test_an_emoji_comes_whole_and_a_cut_one_is_flushed(smol, library):
    emoji = library.decode([10813, 121, 118])
    assert len(emoji) == 1
    assert pieces(smol, [10813, 121, 118]) == ["", "", emoji, ""]
    assert pieces(smol, [10813, 121]) == ["", "", "\ufffd"]


def test_a_real_replacement_character_does_not_stall(smol, library):
    assert pieces(smol, [24211] * 5) == [library.decode([24211])] * 5 + [""]
    assert "\ufffd" in library.decode([24211])


def test_a_bad_byte_loses_no_text(sentencepiece):
    inner, ours = sentencepiece
    assert pieces(ours, map(inner.token_to_id, ["<0xC3>", "<0xA9>", "<0xFF>"])) == ["", "é", "\ufffd", ""]


def test_a_reply_that_starts_inside_a_character_holds_only_its_own_bytes(smol):
    assert pieces(smol, [118, *smol.encode(["hi"])]) == ["\ufffd", "hi", ""]


def test_sentencepiece_drops_only_the_first_space(sentencepiece):
    inner, ours = sentencepiece
    assert pieces(ours, map(inner.token_to_id, ["<s>", "▁a", "▁a"])) == ["", "a", " a", ""]


@given(ids=st.lists(st.one_of(st.integers(0, 300), st.integers(0, 49151)), max_size=30))
def test_joined_pieces_equal_a_one_shot_decode(smol, library, ids):
    assert "".join(pieces(smol, ids)) == library.decode(ids)


def test_nothing_of_a_stop_is_sent_and_held_text_is_released():
    assert filtered(["C,D"], ["AB", "C", ",", "DEF", ",GH"]) == ["AB", "", "", ""]
    assert filtered(["GHI"], ["ABC", ",DEF", ",G", "H"]) == ["ABC", ",DEF", ",", "", "GH"]


@given(st.lists(st.text("ab,", min_size=1, max_size=4), max_size=3), st.lists(st.text("ab,", max_size=4), max_size=8))
def test_stops_do_not_depend_on_how_the_text_is_split(stops, parts):
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if completed := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(completed)]
            break
    assert "".join(filtered(stops, parts)) == expected


def test_a_stop_string_may_be_a_special_token(smol):
    stream = Detokenizer(smol, ["<|im_end|>", "ab"])
    assert [stream.push(token_id) for token_id in smol.encode(["a", "<|im_start|>", "", "<|im_end|>"])] == [
        [],
        [],
        ["a"],
    ]
    assert stream.stopped
