"""Reading many packed cells at once. The compiled reader works on addresses, so it must trust nothing in a file."""

import contextlib
import os
import sys

import numpy as np
import pytest
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.codecs import bands, native
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.store.cells import Entry, Home
from gtpipe.perception.store.packed_column import PackedColumn

GUARD = 0xA5


@pytest.fixture(autouse=True, params=["compiled", "python"])
def reader(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(native, "addresses", lambda: None)


@pytest.fixture
def forge(kit, tmp_path):
    """Makes two cells of any bytes, with a checksum that matches."""

    def cells(content, like, packing):
        (tmp_path / "cell").write_bytes(content)
        column = kit.tensor("t", like.dtype, like.shape)
        home = Home(storage_at(tmp_path), StoredFile("cell", len(content), 0), column)
        entry = Entry(0, len(content), xxhash.xxh3_64_intdigest(content), like.shape, packing)
        return PackedColumn.of_entries([home] * 2, [entry] * 2)

    return cells


def read(cells):
    room = np.full((len(cells) + 2, cells.size), GUARD, np.uint8)
    out = room[1:-1].view(cells.dtype).reshape(len(cells), *cells.shape)
    try:
        cells.read_into(out)
    finally:
        assert (room[[0, -1]] == GUARD).all()
    return out


@pytest.mark.parametrize("name", ["rgb", "gray", "ids", "rough", "smooth", "wide"])
def test_a_crop_has_its_rows_wherever_it_lies_among_the_bands(forge, images, name):
    image = images[name]
    stored, packing = bands.pack(image, ())
    cells, edge = forge(stored.tobytes(), image, packing), packing.band_size // image[0].nbytes
    for bounds in [(0, 1), (len(image) - 1, len(image))], [(edge - 1, edge), (edge, edge + 1)], [(1, edge + 1)] * 2:
        for values, (top, bottom) in zip(read(cells.cropped(np.array(bounds))), bounds, strict=True):
            assert values[top:bottom].tobytes() == image[top:bottom].tobytes()


@pytest.mark.parametrize("length", [0, 1, 2**31 - 1, 2**31, 2**32 - 1])
def test_a_wrong_length_in_the_table_of_bands_raises_or_changes_nothing(forge, images, length):
    stored, packing = bands.pack(image := images["rgb"], ())
    for band in range(3):
        wrong = stored.copy()
        wrong[:36].view(bands.TABLE_ENTRY)["length"][band] = length
        with contextlib.suppress(DataError):
            assert (read(forge(wrong.tobytes(), image, packing)) == image).all()


def test_bands_of_another_size_are_refused(forge, images):
    image = images["rgb"]
    for other in image[:-1], np.concatenate([image, image[:1]]), np.concatenate([image, image]):
        stored, packing = bands.pack(other, ())
        with pytest.raises(DataError, match="does not decompress"):
            read(forge(stored.tobytes(), image, packing))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts descriptors")
def test_a_file_that_changed_is_refused_and_no_descriptor_stays_open(forge, images, tmp_path):
    stored, packing = bands.pack(image := images["rgb"], ())
    content, file = stored.tobytes(), tmp_path / "cell"
    for changed, words in (content[:-1], "were written"), (content + b"0", "were written"), (content[::-1], "checksum"):
        cells = forge(content, image, packing)
        file.write_bytes(changed)
        before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
        for _ in range(20):
            with pytest.raises(DataError, match=words):
                read(cells)
        assert len(os.listdir("/proc/self/fd")) <= before + 1  # noqa: PTH208 - the storage keeps one
    cells = forge(content, image, packing)
    file.unlink()
    with pytest.raises(DataError, match="is missing"):
        read(cells)
