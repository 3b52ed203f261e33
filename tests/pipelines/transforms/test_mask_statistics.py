import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from gtpipe.perception.labels.objects import Objects
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics

ids = st.lists(st.integers(0, 5), max_size=6) | st.lists(st.sampled_from([-1, 0, 1, 70_000, 2**31 - 1]), max_size=4)


@given(st.lists(st.tuples(ids, ids), max_size=4))
def test_each_object_is_found_in_its_own_captures_list(captures):
    type = pa.list_(pa.struct({"instance_id": pa.int32()}))
    listed, wanted = (Objects.of(pa.array([[(id,) for id in pair[at]] for pair in captures], type)) for at in (0, 1))
    pairs = [[(row, id) for row, pair in enumerate(captures) for id in pair[at]] for at in (0, 1)]
    stats = np.arange(5 * len(pairs[0]), dtype=np.int32).reshape(-1, 5)
    expected = [stats[pairs[0].index(each)].tolist() if each in pairs[0] else [-1] * 5 for each in pairs[1]]
    assert MaskStatistics(listed, listed.padded(stats)).of(wanted).tolist() == expected
