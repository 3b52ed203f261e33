import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gtpipe.pipelines.records import first_places, object_keys

small = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)))
any_size = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([-1, 0, 1, 2, 70_000, 2**31 - 1])))


@given(small | any_size, small | any_size)
def test_an_object_is_found_where_it_first_stands(listed, wanted):
    keys = (object_keys(*np.array(pairs, np.int64).reshape(-1, 2).T) for pairs in (listed, wanted))
    assert first_places(*keys).tolist() == [listed.index(each) if each in listed else -1 for each in wanted]
