import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gtpipe.pipelines.trace.records import Lists, first_places, object_keys, owners_and_ids
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics

small = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)))
any_size = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([-1, 0, 1, 2, 70_000, 2**31 - 1])))


@given(small | any_size, small | any_size)
def test_an_object_is_found_where_it_first_stands(listed, wanted):
    keys = (object_keys(*np.array(pairs, np.int64).reshape(-1, 2).T) for pairs in (listed, wanted))
    assert first_places(*keys).tolist() == [listed.index(each) if each in listed else -1 for each in wanted]


ids = st.lists(st.integers(0, 5), max_size=6) | st.lists(st.sampled_from([-1, 0, 1, 70_000, 2**31 - 1]), max_size=4)


@given(st.lists(st.tuples(ids, ids), max_size=4))
def test_each_object_is_found_in_its_own_captures_list(captures):
    type = pa.list_(pa.struct({"instance_id": pa.int32()}))
    listed, wanted = (Lists.of(pa.array([[(id,) for id in pair[at]] for pair in captures], type)) for at in (0, 1))
    pairs = [[(row, id) for row, pair in enumerate(captures) for id in pair[at]] for at in (0, 1)]
    stats = np.arange(5 * len(pairs[0]), dtype=np.int32).reshape(-1, 5)
    expected = [stats[pairs[0].index(each)].tolist() if each in pairs[0] else [-1] * 5 for each in pairs[1]]
    assert MaskStatistics(listed, listed.padded(stats)).of(wanted).tolist() == expected


@given(st.integers(0, 100_000), st.integers(-(2**31), 2**31 - 1))
def test_a_key_gives_back_its_capture_and_any_id(owner, id):
    assert np.concatenate(owners_and_ids(object_keys(np.array([owner]), np.array([id])))).tolist() == [owner, id]
