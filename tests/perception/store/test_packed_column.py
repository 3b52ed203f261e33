"""Reading many packed cells at once, whole or cropped, with either codec."""

import contextlib
import os

import numpy as np
import pytest
import xxhash

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.packing import LENGTH, grid_of
from gtpipe.perception.codecs.tile_format import TILE_ENTRY
from gtpipe.perception.io.disk import DiskStorage
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.store import Layout
from gtpipe.perception.store.cells import Entry, Home
from gtpipe.perception.store.packed_column import PackedColumn, TiledColumn, ZstdColumn
from gtpipe.perception.store.tensor_file import encoded_cell

GUARD = 0xA5

both_codecs = pytest.mark.parametrize("layout", [Layout.PACKED, Layout.COMPACT], ids=lambda layout: layout.value)


@pytest.fixture
def column_of(kit, tmp_path):
    """Makes a column of two cells that hold `image`, and claim to be `like` another. `change` forges them."""

    def column(image, layout, like=None, change=None):
        about = kit.tensor("t", image.dtype, (image if like is None else like).shape)
        data, checksum, _, packing = encoded_cell(image, about, layout)
        if change:
            change(data := data.copy())
            checksum = xxhash.xxh3_64_intdigest(data.data)
            if packing.is_tiled:
                checksum = xxhash.xxh64_intdigest(
                    data[: grid_of(packing, image.nbytes, image.itemsize).table_size].data
                )
        (tmp_path / "cell").write_bytes(data)
        home = Home(storage_at(tmp_path), StoredFile("cell", len(data), 0), about)
        return PackedColumn.of_entries([home] * 2, [Entry(0, len(data), checksum, about.shape, packing)] * 2)

    return column


@pytest.fixture(params=["as the system is", "as on Windows"])
def keeps_files_open(request, monkeypatch):
    if request.param == "as on Windows":
        monkeypatch.delattr(os, "preadv", raising=False)
    return hasattr(os, "preadv")


def read(cells):
    room = np.full((len(cells) + 2, cells.size), GUARD, np.uint8)
    out = room[1:-1].view(cells.dtype).reshape(len(cells), *cells.shape)
    try:
        cells.read_into(out)
    finally:
        assert (room[[0, -1]] == GUARD).all()
    return out


@both_codecs
@pytest.mark.parametrize("name", ["rgb", "noise", "gray", "ids", "rough", "wide", "channels_first"])
def test_a_crop_has_its_pixels_wherever_it_lies(column_of, images, name, layout):
    image, random = images[name], np.random.default_rng(0)
    cells = column_of(image, layout)
    assert type(cells) is (TiledColumn if layout is Layout.PACKED else ZstdColumn)
    edges = [[0, 1, length - 1, length, *np.minimum([31, 32, 33, 64, 255, 256, 257], length)] for length in image.shape]
    for _ in range(20):
        bounds = np.hstack([np.sort(random.choice(each, (2, 2))) for each in edges[:2]])
        for values, (top, bottom, left, right) in zip(read(cells.cropped(bounds)), bounds, strict=True):
            assert values[top:bottom, left:right].tobytes() == image[top:bottom, left:right].tobytes()
    assert cells.cropped(bounds)[0].read().tobytes() == image.tobytes()


@pytest.mark.usefixtures("keeps_files_open")
def test_a_crop_reads_and_decodes_only_its_tiles(column_of, images):
    image = images["noise"]
    cells = column_of(image, Layout.PACKED).cropped(np.array([[70, 90, 260, 300]] * 2))
    is_written = (read(cells) != GUARD).any(axis=(0, 3))
    assert is_written[70:90, 260:300].all() and is_written.sum() == is_written[64:96, 256:].sum()
    length = cells.table[0, LENGTH]
    cells.reader(np.array([0, length]), staged := np.zeros(2 * length, np.uint8))(range(2))
    assert 0.1 < np.count_nonzero(staged) / len(staged) < 0.2


def test_what_a_crop_leaves_out_is_not_taken_for_ids(column_of):
    ids, stray = np.arange(80 * 600, dtype="i4").reshape(80, 600) % 2, int(np.full(4, GUARD, "u1").view("i4")[0])
    renumbering, bounds = Renumbering("t", {1: "one"}, {1: stray}), np.array([[40, 50, 300, 310]] * 2)
    cells = column_of(ids, Layout.PACKED)
    for each in cells.cropped(bounds).renumbered(renumbering), cells.renumbered(renumbering).cropped(bounds):
        assert (read(each)[:, 40:50, 300:310] == ids[40:50, 300:310] * stray).all()


def test_cells_are_staged_as_they_are_in_the_file(column_of, images, tmp_path, keeps_files_open, monkeypatch):
    if keeps_files_open:
        monkeypatch.setattr(DiskStorage, "read_into", None)
    cells, content = column_of(images["rgb"], Layout.PACKED), (tmp_path / "cell").read_bytes()
    staged = np.zeros(2 * len(content) + 3, np.uint8)
    cells.reader(np.array([1, len(content) + 2]), staged)(range(2))
    assert staged.tobytes() == b"\0" + content + b"\0" + content + b"\0"
    for starts in [-1, 0], [0, len(content) + 4]:
        with pytest.raises(ValueError, match="do not fit"):
            cells.reader(np.array(starts), staged)(range(2))


@pytest.mark.usefixtures("keeps_files_open")
def test_a_forged_table_of_tiles_leads_no_read_outside_its_cell(column_of, images):
    image, random = images["noise"], np.random.default_rng(0)

    def change(cell):
        entries = cell[: 14 * 16].view(TILE_ENTRY)
        for field in "start", "length":
            entries[field][4:6] = random.choice([0, 32, 224, len(cell) - 32, len(cell), 2**31, 2**32 - 32], 2)

    for _ in range(30):
        cells = column_of(image, Layout.PACKED, change=change).cropped(np.array([[70, 90]] * 2))
        staged = np.full((3, cells.table[0, LENGTH]), GUARD, np.uint8)
        with pytest.raises(DataError, match="checksum"):
            cells.reader(np.full(2, staged.shape[1]), staged.reshape(-1))(range(2))
        assert (staged[::2] == GUARD).all()


def test_a_malformed_tile_with_right_checksums_is_refused(column_of, images):
    def change(cell):
        entry = cell[:16].view(TILE_ENTRY)[0]
        cell[entry["start"] + 1] = 9
        entry["checksum"] = xxhash.xxh64_intdigest(cell[entry["start"] :][: entry["length"]].data)

    with pytest.raises(DataError, match="does not decompress"):
        read(column_of(images["noise"], Layout.PACKED, change=change))


@pytest.mark.parametrize("length", [0, 1, 2**31 - 1, 2**31, 2**32 - 1])
def test_a_wrong_length_in_the_table_of_bands_raises_or_changes_nothing(column_of, images, length):
    for band in range(3):

        def change(cell, band=band):
            cell[:36].view(bands.TABLE_ENTRY)["length"][band] = length

        with contextlib.suppress(DataError):
            assert (read(column_of(images["rgb"], Layout.COMPACT, change=change)) == images["rgb"]).all()


def test_bands_of_another_size_are_refused(column_of, images):
    image = images["rgb"]
    for other in image[:-1], np.concatenate([image, image[:1]]), np.concatenate([image, image]):
        with pytest.raises(DataError, match="does not decompress"):
            read(column_of(other, Layout.COMPACT, like=image))


@both_codecs
@pytest.mark.usefixtures("keeps_files_open")
@pytest.mark.parametrize("bounds", [[0, 201], [170, 201]])
def test_a_file_that_changed_is_refused(column_of, images, tmp_path, layout, bounds):
    def cells():
        return column_of(images["noise"], layout).cropped(np.array([bounds] * 2))

    cells()
    content = (file := tmp_path / "cell").read_bytes()
    flipped = content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]
    for changed, words in [
        (content[:-1], "were written"),
        (content + b"0", "were written"),
        (content[::-1], "checksum"),
        (flipped, "checksum"),
    ]:
        column = cells()
        file.write_bytes(changed)
        with pytest.raises(DataError, match=words):
            read(column)
    read(column := cells())
    os.truncate(file, 100)
    with pytest.raises(DataError, match=r"cut off|were written"):
        read(column)
    column = cells()
    file.unlink()
    with pytest.raises(DataError, match="is missing"):
        read(column)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.filterwarnings("ignore::gtpipe.errors.GtpipeWarning")
@pytest.mark.parametrize(
    "run", ["solo-groceries", "solo-0.10", "solo-custom-type", "solo-multistep", "legacy-people", "legacy-cube-3d"]
)
def test_a_real_run_stays_small(real_data, tmp_path, run):
    gtpipe.convert(real_data / run, tmp_path / "data")
    assert size_of(tmp_path / "data") / size_of(real_data / run) < (0.45 if run == "solo-groceries" else 1.5)
