"""The host's division of a step's attention among thread blocks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from warmturn_server.runtime.cuda.attention_plan import MAX_SPLITS, NUM_PARTIALS, Room, plan

sequences = st.tuples(st.sampled_from([1, 1, 1, 2, 9, 128, 129, 400]), st.sampled_from([0, 255, 600, 9000, 130_000]))


@given(st.lists(sequences, min_size=1, max_size=80), st.booleans())
def test_each_split_of_each_token_is_computed_once_and_fits(batch, is_in_a_graph):
    counts, past = np.array(batch).T
    room = Room.of(counts.sum(), counts.max() > 1, (counts + past).max())
    inputs = plan(counts.tolist(), past.tolist(), 600, room.prompt_tiles if is_in_a_graph else None)
    places, work = inputs["attention_places"], np.concatenate([inputs["decode_work"], inputs["prompt_work"]])
    assert places[:, :2].tolist() == [[600 * at, p + i] for at, (count, p) in enumerate(batch) for i in range(count)]
    done = sorted((first + index, split) for first, count, split, _ in work.tolist() for index in range(count))
    assert done == [(token, split) for token, splits in enumerate(places[:, 3]) for split in range(splits)]
    assert all(
        len({(row, splits) for row, _, _, splits in places[first:][:count].tolist()}) == 1
        for first, count in work[:, :2]
    )
    partials = [first + split for *_, first, splits in places.tolist() if splits > 1 for split in range(splits)]
    assert partials == list(range(len(partials)))
    assert (len(partials) <= NUM_PARTIALS, places[:, 3].max() <= MAX_SPLITS) == (True, True)
    if is_in_a_graph:
        assert (len(inputs["decode_work"]) <= room.decode_rows, len(inputs["prompt_work"]) <= room.prompt_rows) == (
            True,
            True,
        )


def test_one_long_cache_among_short_ones_is_split_alone():
    places = plan([1] * 64, [80_000] + [500] * 63, 400)["attention_places"]
    assert places[:, 3].tolist() == [45] + [1] * 63
