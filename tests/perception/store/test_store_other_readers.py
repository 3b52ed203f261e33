"""The format as other programs see it. Nothing here imports gtpipe: `read_dataset` follows docs/reference/format.md."""

import json
import math
import struct

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tile_twin
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh64_intdigest

DTYPES = {
    **{"Byte": "u1", "Char": "<u2", "Bool": "?", "Int": "<i4"},
    **{"Uint": "<u4", "Float": "<f4", "Double": "<f8", "Long": "<i8"},
}


def unfilter(band, which, row_size):
    rows = np.frombuffer(band, "u1").reshape(-1, row_size).copy()
    if which == 2:
        pixels = rows.reshape(-1, 3)
        pixels[:, [0, 2]] += pixels[:, [1]]
    if which in (3, 4):
        z = rows.reshape(len(rows), 4, -1).transpose(0, 2, 1).copy().view("<u4")[..., 0]
        rows = (z >> 1) ^ -(z & 1)
    for y in range(1, len(rows) if which else 0):
        rows[y] += 2 * rows[y - 1] - rows[y - 2] if which == 4 and y >= 2 else rows[y - 1]
    return rows.tobytes()


def unpack(cell, index, size):
    starts = range(0, size, index["band_size"])
    at, bands = 12 * len(starts), []
    for start, (length, checksum) in zip(starts, struct.iter_unpack("<IQ", cell[:at]), strict=True):
        frame, at = cell[at : at + length], at + length
        assert xxh3_64_intdigest(frame) == checksum
        band = pa.Codec("zstd").decompress(frame, min(index["band_size"], size - start))
        bands.append(unfilter(band, index["filter"], index["row_size"]))
    assert at == len(cell)
    return b"".join(bands)


def untile(cell, index, dtype):
    channels = index["filter"] - 4
    width = index["row_size"] // (channels * dtype.itemsize)
    shape = math.prod(index["shape"]) // (width * channels), width, channels
    table = cell[: 16 * len(tile_twin.places(shape))]
    assert xxh64_intdigest(cell[: tile_twin.aligned(len(table))]) == index["checksum"]
    for start, length, checksum in struct.iter_unpack("<IIQ", table):
        assert xxh64_intdigest(cell[start : start + length]) == checksum
    return tile_twin.decode(cell, shape, dtype).reshape(index["shape"])


def read_file(path, about):
    content = path.read_bytes()
    assert (len(content), xxh3_64_hexdigest(content)) == (about["size"], about["checksum"])
    return content


def read_captures(path, about):
    content = read_file(path, about)
    tail, file = content[-about["tail_size"] :], pq.ParquetFile(path, page_checksum_verification=True)
    assert xxh3_64_hexdigest(tail) == about["tail_checksum"]
    end = len("PAR1")
    for offset, length, checksum in struct.iter_unpack(
        "<QQQ", tail[: 24 * file.num_row_groups * len(file.schema_arrow)]
    ):
        assert (offset, xxh3_64_intdigest(content[offset : offset + length])) == (end, checksum)
        end += length
    assert end + len(tail) == len(content)
    return file.read().to_pydict()


def read_tensor(path, manifest, shard, column, index):
    stored, dtype = column["stored_name"], np.dtype(DTYPES[column["element_type"]])
    content = read_file(path / "tensors" / stored / f"{shard['name']}.arrow", shard["tensors"][stored])
    cell = content[index["offset"] :][: index["length"]]
    if index["filter"] > 4:
        return untile(cell, index, dtype)
    assert xxh3_64_intdigest(cell) == index["checksum"]
    if manifest["codec"] != "raw":
        cell = unpack(cell, index, math.prod(index["shape"]) * dtype.itemsize)
    return np.frombuffer(cell, dtype).reshape(index["shape"])


def read_dataset(path):
    content = max(file for file in path.glob("manifest/*.json") if file.stat().st_size).read_bytes()
    manifest = json.loads(content)
    assert manifest["checksum"] == xxh3_64_hexdigest(content.partition(b"\n")[2])
    assert manifest["format_version"] == 2
    values = {column["name"]: [] for column in manifest["columns"]}
    for shard in manifest["shards"]:
        fields = read_captures(path / "captures" / f"{shard['name']}.parquet", shard["captures"])
        for column in manifest["columns"]:
            if column["element_type"] is None:
                values[column["name"]] += fields[column["stored_name"]]
            else:
                values[column["name"]] += [
                    index and read_tensor(path, manifest, shard, column, index)
                    for index in fields["_" + column["stored_name"]]
                ]
    return values


def arrow_table(path, name):
    [file] = path.glob(f"tensors/{name}/*.arrow")
    table = pa.ipc.open_file(pa.memory_map(str(file))).read_all()
    table.validate(full=True)
    return table


def test_a_stranger_reads_every_filter_and_element_type(kit, tmp_path, layout, images):
    arrays = images | {name: np.arange(6).astype(dtype).reshape(3, 2) for name, dtype in DTYPES.items()}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2), "u1")}
    values = {name: [None, array, None] for name, array in arrays.items()}
    columns = [kit.tensor(name, array.dtype, array.shape) for name, array in arrays.items()]
    kit.write(tmp_path, columns, values, layout=layout, shard_rows=2)
    stored = read_dataset(tmp_path)
    assert stored["sequence"] == [0, 1, 2]
    for name in arrays:
        assert kit.bits(stored[name]) == kit.bits(values[name])
    if filters := {"packed": {0, 5, 7}, "compact": {0, 1, 2, 3, 4}}.get(layout.value):
        assert {arrow_table(tmp_path, name)["filter"][1].as_py() for name in images} == filters


def test_a_packed_arrow_file_describes_itself(kit, tmp_path):
    expected = kit.contents(kit.small(tmp_path))["t"]
    table = arrow_table(tmp_path, "t")
    assert json.loads(table.schema.metadata[b"gtpipe"])["element_type"] == "Int"
    first, null, _ = table.to_pylist()
    assert set(null.values()) == {None}
    assert (tuple(first["shape"]), unpack(first["data"], first, 24)) == expected[0][1:]


def test_pyarrow_alone_reads_the_plain_layout(kit, tmp_path):
    array = np.arange(6, dtype="f4").reshape(2, 3)
    columns = [kit.tensor("fixed", "f4", (2, 3)), kit.tensor("varying", "f4", (None, 3))]
    values = {"fixed": [array, -array, None], "varying": [array, None, array[:1]]}
    kit.write(tmp_path, columns, values, layout="plain")
    fixed, varying = (arrow_table(tmp_path, name)["tensor"] for name in values)
    assert fixed.is_null().to_pylist() == [False, False, True]
    np.testing.assert_array_equal(fixed.chunk(0)[:2].to_numpy_ndarray(), [array, -array])
    assert varying.type.extension_name == "arrow.variable_shape_tensor"
    assert [row for chunk in varying.chunks for row in chunk.storage.to_pylist()] == [
        {"data": [0, 1, 2, 3, 4, 5], "shape": [2, 3]},
        None,
        {"data": [0, 1, 2], "shape": [1, 3]},
    ]


@pytest.mark.parametrize("shard_rows", [2, 3])
def test_duckdb_opens_the_captures(kit, tmp_path, shard_rows):
    kit.small(tmp_path, shard_rows=shard_rows)
    query = "select sequence, extras, _t.shape from read_parquet(?) order by sequence"
    rows = duckdb.execute(query, [str(tmp_path / "captures" / "*.parquet")]).fetchall()
    assert rows == [(0, "1", [2, 3]), (1, None, None), (2, "[]", [2, 3])]
