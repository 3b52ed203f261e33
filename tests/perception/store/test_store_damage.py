import contextlib
import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.codecs.bands import pack
from gtpipe.perception.codecs.packing import Packing
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.store import StoreSource, StoreWriter
from gtpipe.perception.store.cells import Entry, Home
from gtpipe.perception.store.packed_column import PackedColumn

SUFFIXES = ["json", "parquet", "arrow"]


def flipped(content, place, bit=0):
    return content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]


def sign_manifest(path, fields):
    """Store a manifest that is wrong, yet matches its checksum."""
    body = json.dumps({key: fields[key] for key in fields if key not in ("format", "checksum")})[1:].encode()
    first_line = f'{{"format":"gtpipe","checksum":"{xxhash.xxh3_64_hexdigest(body)}",\n'
    path.write_bytes(first_line.encode() + body)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_flipped_bit_raises_or_changes_nothing(kit, tmp_path, layout, suffix):
    source = kit.small(tmp_path, layout=layout)
    expected = kit.contents(source)
    index = pq.read_table(next(tmp_path.rglob("*.parquet"))).columns[-1].drop_null().to_pylist()
    [file] = tmp_path.rglob(f"*.{suffix}")
    content = file.read_bytes()
    never_read = {
        "json": set(),
        "parquet": set(range(len("PAR1"))),
        "arrow": set(range(len(content))).difference(*(range(e["offset"], e["offset"] + e["length"]) for e in index)),
    }[suffix]
    for place in range(0, len(content), 3):
        file.write_bytes(flipped(content, place, place % 8))
        if place in never_read:
            assert kit.contents(StoreSource(tmp_path)) == expected
        else:
            with pytest.raises(DataError, match=file.name):
                kit.contents(StoreSource(tmp_path))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_off_or_missing_file_raises(kit, tmp_path, layout, suffix):
    kit.small(tmp_path, layout=layout)
    [file] = tmp_path.rglob(f"*.{suffix}")
    content = file.read_bytes()
    for size in 0, 1, len(content) // 2, len(content) - 1:
        file.write_bytes(content[:size])
        with pytest.raises(DataError, match=file.name):
            kit.contents(StoreSource(tmp_path))
    file.unlink()
    with pytest.raises(DataError, match="no manifest" if suffix == "json" else "is missing"):
        kit.contents(StoreSource(tmp_path))


def test_a_damaged_cell_is_neither_read_into_an_array_nor_copied(kit, tmp_path, layout):
    source = kit.small(tmp_path / "a", layout=layout)
    captures = source.read([0], list(source.schema))
    [cell], [file] = captures.tensors["t"], tmp_path.rglob("*.arrow")
    offset = pq.read_table(next(tmp_path.rglob("*.parquet"))).columns[-1][0]["offset"].as_py()
    file.write_bytes(flipped(file.read_bytes(), offset))
    with pytest.raises(DataError, match="checksum"):
        cell.read(np.empty((2, 3), "i4"))
    with pytest.raises(DataError, match="checksum"), StoreWriter(tmp_path / "b", source.schema) as writer:
        writer.write_shard(0, [captures], kit.serial_map)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fields: fields.update(format_version=3), "format version 3.*Upgrade"),
        (lambda fields: fields.update(codec="lz9"), "codec 'lz9'.*Upgrade"),
        (lambda fields: fields["columns"][-1].update(kind="radar"), "kind 'radar'.*Upgrade"),
        (lambda fields: fields["columns"][-1].update(stored_name="../t"), "cannot name a file"),
        (lambda fields: fields["shards"][0].update(name="../../x"), "cannot name a file"),
        (lambda fields: fields["shards"][0].update(rows=4), "3 rows, not 4"),
        (lambda fields: fields["shards"][0]["captures"].update(size=2**47, tail_size=2**46), "were written"),
    ],
)
def test_a_manifest_that_cannot_be_followed_says_why(kit, tmp_path, change, message):
    kit.small(tmp_path)
    [file] = tmp_path.rglob("*.json")
    fields = json.loads(file.read_bytes())
    change(fields)
    sign_manifest(file, fields)
    with pytest.raises(DataError, match=message):
        kit.contents(StoreSource(tmp_path))


def test_no_value_in_a_manifest_brings_any_other_error(kit, tmp_path, layout):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    kit.small(tmp_path, layout=layout)
    [file] = tmp_path.rglob("*.json")
    fields, choose = json.loads(file.read_bytes()), random.Random(3)
    for node, key in list(places(fields)):
        original = node[key]
        for node[key] in choose.sample([None, -1, 0, 1.5, "", "t", "camera", "Long", [], [[]], {}], 4):
            sign_manifest(file, fields)
            with contextlib.suppress(DataError):
                source = StoreSource(tmp_path)
                for cells in source.read(range(len(source)), list(source.schema)).tensors.values():
                    [cell.read() for cell in cells if cell]
        node[key] = original


@pytest.fixture
def forge(kit, tmp_path):
    """Makes a packed cell of any bytes and claims, with a checksum that matches."""

    def cell(content, shape, packing):
        (tmp_path / "cell").write_bytes(content)
        entry = Entry(0, len(content), xxhash.xxh3_64_intdigest(content), shape, packing)
        column = kit.tensor("t", "u1", (None,) * len(shape))
        home = Home(storage_at(tmp_path), StoredFile("cell", len(content), 0), column)
        return PackedColumn.of_entries([home], [entry])[0]

    return cell


@pytest.mark.parametrize(
    ("shape", "packing"),
    [
        ((2**30, 2**30), Packing(0, 1, 96)),
        ((2**30,), Packing(0, 1, 2**30)),
        ((0, 2**30, 2**30, 2**30), Packing(0, 1, 96)),
        ((-4, -3), Packing(0, 1, 96)),
        ((12,), Packing(9, 1, 96)),
        ((12,), Packing(1, 0, 96)),
        ((12,), Packing(1, 6, 0)),
        ((12,), Packing(1, 5, 10)),
        ((12,), Packing(2, 4, 12)),
        ((12,), Packing(3, 6, 12)),
        ((12,), Packing(5, 0, 0)),
        ((12,), Packing(5, 12, 384)),
        ((0,), Packing(5, 1, 32)),
        ((2**15, 2**15), Packing(5, 2**15, 2**20)),
    ],
)
def test_an_impossible_claim_is_refused_before_anything_is_allocated(forge, shape, packing):
    with pytest.raises(DataError, match="damaged"):
        forge(bytes(40), shape, packing)


def test_bands_that_do_not_fill_the_tensor_exactly_raise(forge, images):
    image = images["rgb"]
    packed, packing = pack(image, ())
    content = packed.tobytes()
    last_band = content.rindex(b"\x28\xb5\x2f\xfd")
    for wrong in content[:last_band], content[:-1], content + content[last_band:], content[::-1]:
        with pytest.raises(DataError, match="does not decompress"):
            forge(wrong, image.shape, packing).read()
