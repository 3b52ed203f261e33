import pickle
import random

import pyarrow as pa
import pytest

from gtpipe.perception.exporters.common.numbering import Numbering
from gtpipe.perception.model.packed_ints import PackedInts


@pytest.mark.parametrize("count", [0, 1, 4096, 10_000])
def test_it_holds_what_a_list_does(count):
    seeded = random.Random(count)
    values = [seeded.choice([-(2**63), 2**63 - 1, index, seeded.getrandbits(63)]) for index in range(count)]
    packed = pickle.loads(pickle.dumps(PackedInts(values)))
    assert list(packed) == [packed[index] for index in range(len(packed))] == values
    with pytest.raises(IndexError):
        packed[count]


def test_a_pattern_takes_no_room():
    assert len(pickle.dumps(PackedInts(index // 3 for index in range(100 * 4096)))) < 20_000


@pytest.mark.parametrize("names", [["run", "sequence"], ["run", "sequence", "sensor"], None])
def test_keys_are_numbered_in_their_order(names):
    seeded = random.Random(0)
    keys = {
        (seeded.choice("bä"), seeded.randrange(-1, 900), seeded.randrange(5), seeded.choice("zy")) for _ in range(9000)
    }
    table = pa.table(list(zip(*sorted(keys), strict=True)), names=["run", "sequence", "step", "sensor"])
    names = names or table.column_names
    numbering = Numbering([table[:1001], table[1001:]], names)
    distinct = sorted({tuple(row.values()) for row in table.select(names).to_pylist()})
    assert list(map(numbering.get, distinct)) == list(range(len(distinct)))
    assert numbering.runs == ["b", "ä"] and numbering.get(("c", *distinct[0][1:])) is None
