"""Seeded changes to every kind of file that gtpipe reads. Whatever they do, only GtpipeError may come out."""

import contextlib
import json
import os
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xxhash
from legacy_writer import LegacyRun
from PIL import Image
from rows import rows_of

import gtpipe
from gtpipe.errors import GtpipeError
from gtpipe.perception.codecs.bands import pack
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.store.cells import Entry, Home
from gtpipe.perception.store.packed_column import PackedColumn

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

ROUNDS = int(os.environ.get("GTPIPE_FUZZ_ROUNDS", "25"))
ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    1e308,
    "NaN",
    "",
    "x",
    "\ud800",
    "a\0",
    "../..",
    [],
    [[]],
    [{}],
    [1],
    {},
    {"a": 1},
]


def scrambled(content):
    """Versions of the bytes with one cut, flip, insertion or removal. Headers and footers get most of them."""
    seeded = random.Random(0)
    for _ in range(ROUNDS):
        at = seeded.choice([seeded.randrange(len(content)), seeded.randrange(-150, 150)]) % len(content)
        middle, end = seeded.choice(
            [(b"", len(content)), (b"", at + 3), *((seeded.randbytes(n), at + 1) for n in (1, 1, 1, 4))]
        )
        yield content[:at] + middle + content[end:]


def with_odd_values(value):
    """Versions of the JSON with one value replaced or removed. Each key is as likely as any other."""

    def gather(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.setdefault(key if isinstance(key, str) else 0, []).append((parent, key))
            if isinstance(parent[key], dict | list):
                gather(parent[key])

    places, seeded = {}, random.Random(0)
    gather(value)
    for _ in range(ROUNDS):
        parent, key = seeded.choice(seeded.choice(list(places.values())))
        before, parent[key] = parent[key], seeded.choice(ODD)
        if isinstance(parent, dict) and seeded.random() < 0.2:
            del parent[key]
        yield json.dumps(value).encode()
        parent[key] = before


def use(source, out):
    gtpipe.validate(source, workers=1)
    for action in (
        lambda: gtpipe.open(source).objects(),
        lambda: gtpipe.convert(source, out, to="solo", overwrite=True),
    ):
        with contextlib.suppress(GtpipeError):
            action()


@pytest.fixture
def small(sample, tmp_path):
    """One capture, with few images."""
    run = shutil.copytree(
        sample, tmp_path / "run", ignore=shutil.ignore_patterns("sequence.1", "step1*", "*_0.*", "*[ln].exr")
    )
    path = run / "sequence.0/step0.frame_data.json"
    frame = json.loads(path.read_bytes())
    frame["captures"] = [each for each in frame["captures"] if each["id"] == "camera"]
    path.write_text(json.dumps(frame))
    return run


@pytest.mark.parametrize("name", ["sequence.0/step0.frame_data.json", "annotation_definitions.json", "metadata.json"])
def test_solo_json(small, tmp_path, name):
    for content in with_odd_values(json.loads((small / name).read_bytes())):
        (small / name).write_bytes(content)
        use(small, tmp_path / "out")


@pytest.mark.parametrize("name", ["captures_000", "metrics_000", "annotation_definitions"])
def test_legacy_json(sample, tmp_path, name):
    run = LegacyRun(sample, tmp_path / "old")
    run.captures, run.metrics = run.captures[:1], run.metrics[:2]
    for folder in run.save().glob("camera.*"):
        shutil.rmtree(folder)
    path = run.folder / f"{name}.json"
    original = path.read_bytes()
    for content in (*with_odd_values(json.loads(original)), *list(scrambled(original))[::5]):
        path.write_bytes(content)
        use(run.root, tmp_path / "out")


@pytest.mark.parametrize("name", ["camera.png", "camera.jpg", "camera.instance segmentation.png", "camera.Depth.exr"])
def test_images(small, name):
    path = small / "sequence.0" / f"step0.{name.replace('jpg', 'png')}"
    if name.endswith("jpg"):
        Image.open(path).convert("RGB").save(path, "JPEG")
    for content in scrambled(path.read_bytes()):
        path.write_bytes(content)
        with contextlib.suppress(GtpipeError):
            rows_of(small)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.parquet", "a.arrow"])
def test_files_of_tensors(tmp_path, name):
    array, path = np.arange(60, dtype="f4").reshape(3, 4, 5), tmp_path / name
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(array), "y": [[1], [], None], "z": list("abc")})
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array, z=list("abc"))
    pq.write_table(table, tmp_path / "a.parquet")
    pa.feather.write_feather(table, tmp_path / "a.arrow", compression="uncompressed")
    for content in scrambled(path.read_bytes()):
        path.unlink()  # the last one may still be mapped
        path.write_bytes(content)
        with contextlib.suppress(GtpipeError):
            rows_of(path)


def test_the_description_of_an_npz_export(small, tmp_path):
    path = gtpipe.convert(small, tmp_path / "npz", to="npz").destination / "gtpipe-columns.json"
    for content in with_odd_values(json.loads(path.read_bytes())):
        path.write_bytes(content)
        use(path.parent, tmp_path / "out")


@pytest.mark.parametrize("pattern", ["manifest/*", "captures/*", "tensors/rgb/*"])
def test_a_damaged_dataset_raises_or_is_unchanged(small, tmp_path, pattern):
    [path] = gtpipe.convert(small, tmp_path / "data").destination.glob(pattern)
    expected = rows_of(tmp_path / "data")
    for content in scrambled(path.read_bytes()):
        path.write_bytes(content)
        with contextlib.suppress(GtpipeError):
            assert rows_of(tmp_path / "data") == expected


@pytest.mark.parametrize("name", ["rgb", "depth"])
def test_the_codec_behind_a_checksum_that_matches(sample, tmp_path, name):
    dataset = gtpipe.open(sample)
    column, array = dataset.schema[name], dataset[0][name].numpy()
    packed, packing = pack(array, column.dims)
    seeded = random.Random(0)
    for content in scrambled(bytes(packed)):
        (tmp_path / "cell").write_bytes(content)
        claimed = packing._replace(**{seeded.choice(packing._fields): seeded.choice([*packing, 1, 2, 3, 4, 12])})
        entry = Entry(
            0, len(content), xxhash.xxh3_64_intdigest(content), array.shape, seeded.choice([packing, claimed])
        )
        with contextlib.suppress(GtpipeError):
            home = Home(storage_at(tmp_path), StoredFile("cell", len(content), 0), column)
            assert PackedColumn.of_entries([home], [entry])[0].read().shape == array.shape


def test_pipeline_files(stored, feed, tmp_path):
    path, seeded = tmp_path / "feed.toml", random.Random(0)
    lines = feed.read_text().splitlines()
    values = [
        "0",
        "-1",
        "1e99",
        "nan",
        "true",
        '""',
        '"rgb"',
        "[]",
        "[[1]]",
        '["a", 1]',
        "{a = 1}",
        "1979-05-27",
        "9" * 30,
    ]
    changed = [
        "\n".join([*lines[:at], f"{line.partition('=')[0]}= {value}", *lines[at + 1 :]]).encode()
        for at, line in enumerate(lines)
        if "=" in line
        for value in seeded.sample(values, min(len(values), ROUNDS // 6))
    ]
    for content in (*scrambled(feed.read_bytes()), *changed):
        path.write_bytes(content)
        with contextlib.suppress(GtpipeError):
            gtpipe.process(stored, tmp_path / "out", path, backend="cpu", dry_run=True)
