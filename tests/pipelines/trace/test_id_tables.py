import numpy as np
import pytest

import gtpipe
from gtpipe.perception.labels.keys import object_keys
from gtpipe.pipelines.trace.id_tables import IdTables


@pytest.mark.parametrize("count", [1, 300, 20_000])
def test_tables_grow_in_proportion_to_scattered_ids(count):
    ids = np.random.default_rng(0).integers(-(2**31), 2**31, 4 * count)
    tables = IdTables(object_keys(np.arange(4).repeat(count), ids), 4)
    assert tables.ids.shape[1] <= max(4 * count, 256) + 1
    for table, own in zip(tables.ids, ids.reshape(4, count), strict=True):
        assert np.isin(own, table).all()


def test_each_of_thousands_of_scattered_ids_finds_its_own_class(backend, tmp_path):
    rng = np.random.default_rng(1)
    ids = np.append(np.arange(4), 4 + rng.choice(2**31 - 4, 64 * 64 - 4, replace=False)).astype(np.int32)
    classes = np.where(np.arange(len(ids)) < 2, 0, rng.integers(0, 4, len(ids)))  # class 0 is not listed
    listed = [
        {"instance_id": int(id_), "label_id": int(label), "label": "abc"[label - 1]}
        for id_, label in zip(ids, classes, strict=True)
        if label
    ]
    row = {"instance": ids.reshape(64, 64), "instances": listed}
    data = gtpipe.write(tmp_path / "data", [row], kinds={"instance": "instance", "instances": "instances"}).destination
    (batch,) = gtpipe.batches(data, [{"use": "semantic_from_instance"}], backend=backend)
    unknown = (classes == 0) & (ids != 0)
    np.testing.assert_array_equal(batch["semantic"].numpy().ravel(), np.where(unknown, -1, classes))
