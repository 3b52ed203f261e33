import numpy as np
import pyarrow as pa
import pytest

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.tensor_column import LazyTensor, TensorColumn
from gtpipe.perception.store import Layout, StoreSource, StoreWriter


class Kit:
    """Short ways to make, write and read back a dataset given as `{column: [a value a row]}`."""

    @staticmethod
    def serial_map(function, items):
        return list(map(function, items))

    @staticmethod
    def tensor(name, dtype, shape):
        return Column(name, kinds.TENSOR, ElementType.from_dtype(dtype), shape)

    @staticmethod
    def captures(schema, values):
        count = len(next(iter(values.values())))
        keys = {"run": ["r"] * count, "sequence": range(count), "step": [0] * count, "sensor": ["c"] * count}
        return Captures(
            pa.table(keys | values, schema.records_schema()),
            {
                name: TensorColumn.of(
                    [row if isinstance(row, LazyTensor | None) else LazyTensor.of(row) for row in rows]
                )
                for name, rows in values.items()
                if schema[name].is_tensor
            },
        )

    def write(self, path, columns, values, *, shard_rows=1000, batch_rows=2, **options):
        schema = Schema(columns)
        everything = self.captures(schema, values)
        rows = range(len(everything))
        with StoreWriter(path, schema, **options) as writer:
            records = []
            for start in rows[::shard_rows]:
                shard = rows[start : start + shard_rows]
                batches = (everything.take(shard[at:][:batch_rows]) for at in range(0, len(shard), batch_rows))
                records.append(writer.write_shard(len(records), batches, self.serial_map))
            writer.commit(records)
        return StoreSource(path)

    @staticmethod
    def bits(arrays):
        return [None if each is None else (each.dtype, each.shape, each.tobytes()) for each in arrays]

    def contents(self, source):
        """Every value of a source, in a form that compares bit for bit."""
        captures = source.read(range(len(source)), list(source.schema))
        return captures.records.to_pydict() | {
            name: self.bits(each and each.read() for each in column) for name, column in captures.tensors.items()
        }

    def small(self, path, value=1, **options):
        """Three rows with a label, a tensor and a null."""
        columns = [Column("extras", kinds.JSON), self.tensor("t", "i4", (2, 3))]
        array = np.arange(6, dtype="i4").reshape(2, 3) * value
        return self.write(path, columns, {"extras": ["1", None, "[]"], "t": [array, None, -array]}, **options)


@pytest.fixture
def kit():
    return Kit()


@pytest.fixture(params=Layout, ids=lambda layout: layout.value)
def layout(request):
    return request.param


@pytest.fixture(scope="session")
def images():
    """Tensors of several bands, on which each filter wins at least once. No height divides into bands."""
    random = np.random.default_rng(0)

    def walk(*shape):
        return random.integers(0, 256, (1, *shape[1:])) + random.integers(-1, 2, shape).cumsum(axis=0)

    floats = (0x3F800000 + walk(131, 401) * 2**14 + random.integers(0, 2**14, 401)).astype("u4").view("f4")
    floats[7, :3] = np.array([0x7FC12345, 0xFFFFFFFF, 0x80000000], "u4").view("f4")
    slope = (np.arange(131)[:, None] * random.integers(-9999, 9999, 401) + 0x3F800000).astype("u4").view("f4")
    slope[::9] = np.nextafter(slope[::9], 0)
    slope += (np.arange(131, dtype="f4")[:, None] * random.random(401, "f4") / 1000).astype("f4")
    return {
        "rgb": (walk(201, 403, 1) + walk(201, 403, 3) // 4).astype("u1"),
        "gray": walk(301, 701).astype("u1"),
        "noise": random.integers(0, 256, (201, 403, 3), "u1"),
        "ids": (walk(131, 401) // 64).astype("i4"),
        "rough": floats,
        "smooth": slope,
        "channels_last": np.stack([slope, floats, -slope], axis=-1),
        "channels_first": np.stack([slope, floats, -slope]),
        "wide": walk(19, 30_001).astype("u1"),
        "flat": random.integers(0, 9, 100_003).astype("f8"),
    }
