"""Columns of tensors against plain lists of arrays."""

import numpy as np
import pytest

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.model.tensor_column import LazyTensor, TensorColumn
from gtpipe.perception.store import StoreSource
from gtpipe.perception.store.packed_column import PackedColumn

SWAP = Renumbering("'ids' of a", {1: "cat", 2: "dog"}, {1: 2, 2: 1})
SWAPPED = np.array([0, 2, 1], np.int32)


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    """Each way of holding tensors, with the arrays that it holds."""
    folder, rng, made = tmp_path_factory.mktemp("columns"), np.random.default_rng(0), {}
    usual, other = (130, 131), (3, 131)
    for name, shapes in {"a": [usual] * 3, "b": [usual] * 2, "mixed": [usual, None, other], "plain": [usual]}.items():
        arrays = [shape and rng.integers(0, 3, shape, np.int32) for shape in shapes]
        layout = "plain" if name == "plain" else "packed"
        gtpipe.write(folder / name, [{"ids": array} for array in arrays], layout=layout)
        made[name] = StoreSource(folder / name).read(range(len(arrays)), ["ids"]).tensors["ids"], arrays
    return made | {"memory": (TensorColumn.of_arrays(made["b"][1]), made["b"][1])}


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_operations_reads_as_the_arrays_do(columns, seed):
    rng = np.random.default_rng(seed)
    column, arrays = columns[rng.choice(list(columns))]
    for operation in rng.choice(["concatenate", "take", "repeated", "renumbered", "map"], 5):
        if operation == "concatenate":
            more, more_arrays = columns[rng.choice(list(columns))]
            column, arrays = TensorColumn.concatenate([column, more]), arrays + more_arrays
        elif operation in ("take", "repeated"):
            rows = rng.integers(0, len(arrays), 4).tolist()
            column, arrays = getattr(column, operation)(rows), [arrays[row] for row in rows]
        else:
            column = column.renumbered(SWAP) if operation == "renumbered" else column.map(SWAPPED.take)
            arrays = [None if array is None else SWAPPED[array] for array in arrays]
    assert column.is_null().tolist() == [array is None for array in arrays]
    assert column.shapes() == {array.shape for array in arrays if array is not None}
    for tensor, array in zip(column, arrays, strict=True):
        assert tensor is None if array is None else np.array_equal(tensor.read(), array)
    rows = [row for row, array in enumerate(arrays) if array is None or len(array) == 130]
    out = np.full((len(rows), 130, 131), 7, np.int32)
    column.take(rows).cropped(np.tile([126, 129], (len(rows), 1))).read_into(out)
    assert all(
        (out[at, 126:129] == (0 if arrays[row] is None else arrays[row][126:129])).all() for at, row in enumerate(rows)
    )


def test_packed_rows_of_several_datasets_are_one_table_again_once_the_others_are_left_out(columns):
    parts = [columns["a"][0], columns["mixed"][0].renumbered(SWAP), columns["memory"][0], columns["b"][0]]
    assert isinstance(TensorColumn.concatenate(parts).take([8, 3, 0]), PackedColumn)


def test_renumbered_rows_have_no_packed_bytes_to_copy(columns):
    column = TensorColumn.concatenate([columns["a"][0][:1], columns["b"][0][:1].renumbered(SWAP)])
    assert column.packed_bytes(0) and column.packed_bytes(1) is None


def test_a_repeated_tensor_is_decoded_once():
    loads = []
    tensor = LazyTensor.loading((2,), lambda: loads.append(1) or np.arange(2))
    assert [each.read().tolist() for each in TensorColumn.of([tensor]).repeated([0, 0, 0])] == [[0, 1]] * 3
    assert len(loads) == 1


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "u4", "i8"])
@pytest.mark.parametrize("length", [0, 1, 7, 8, 1001])
def test_renumbering_changes_each_id_once(dtype, length):
    moved = {1: 2, 2: 1, 3: 200, 257: 4, -1: 5}  # the last two fit only some types
    choices = [id_ for id_ in (0, 9, *moved) if np.iinfo(dtype).min <= id_ <= np.iinfo(dtype).max]
    ids = np.random.default_rng(0).choice(choices, length).astype(dtype)
    renumbering = Renumbering("'ids' of a", dict.fromkeys(moved, "named"), moved)
    assert renumbering.copy_of(ids).tolist() == [moved.get(id_, id_) for id_ in ids.tolist()]
    with pytest.raises(DataError, match="holds the id 200"):
        renumbering.copy_of(np.append(ids, 200).astype(dtype))
