"""Every source, sink and command in a bucket gives what it gives on a disk."""

import gc
import json
import multiprocessing
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from legacy_writer import LegacyRun
from outputs import exported
from rows import rows_of
from scenes import holed_video
from typer.testing import CliRunner

import gtpipe
from gtpipe.cli.commands import app
from gtpipe.errors import DataError, DestinationExistsError, MissingPathError, UsageError
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.exporters.registry import FORMATS
from gtpipe.perception.io.buckets import bucket as bucket_module
from gtpipe.perception.io.buckets import storage as bucket_storage
from gtpipe.perception.io.buckets.listing import Listings
from gtpipe.perception.io.locations import as_location, names_in, storage_at
from gtpipe.perception.model import distributed_map


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def in_bucket(s3, solo_in_bucket):
    """The sample as a dataset."""
    return gtpipe.convert(solo_in_bucket, f"{s3.new_url()}/data").destination


def test_solo_becomes_a_dataset(s3, in_bucket, stored, tmp_path):
    assert type(in_bucket) is str and isinstance(stored, Path)
    assert rows_of(in_bucket) == rows_of(s3.download(in_bucket, tmp_path)) == rows_of(stored)
    assert {key.partition("/")[0] for key in s3.keys(in_bucket)} == {"manifest", "captures", "tensors"}


def test_the_plain_layout_is_read_by_ranges(bucket, stored, proxy):
    gtpipe.convert(stored, bucket, layout="plain")
    proxy.reset()
    assert rows_of(bucket) == rows_of(stored)
    ranges = [each.headers["range"] for each in proxy.requests if each.path.endswith(".arrow")]
    assert ranges and not any(each.startswith("bytes=0-") for each in ranges)


def test_process_and_batches(in_bucket, solo_in_bucket, stored, bucket, feed, tmp_path):
    gtpipe.process(in_bucket, bucket, feed, backend="cpu")
    assert rows_of(bucket) == rows_of(gtpipe.process(stored, tmp_path, feed, backend="cpu").destination)
    feeds = [gtpipe.batches(src, feed, 3, shuffle=True, epoch=0) for src in (stored, in_bucket, solo_in_bucket)]
    for local, *others in zip(*feeds, strict=True):
        for other in others:
            assert all(np.array_equal(other[name].numpy(), local[name].numpy()) for name in ("image", "instance"))


@pytest.mark.parametrize("to", FORMATS)
def test_every_export(s3, stored, bucket, tmp_path, to):
    options = {"to": to, "split": "train=0.5,val=0.5", "upright": to == "kitti"}
    local = gtpipe.convert(stored, tmp_path / "local" / "out", **options)
    result = gtpipe.convert(stored, f"{bucket}/out", **options)
    assert exported(s3.download(result.destination, tmp_path / "out")) == exported(local.destination)
    assert (result.bytes_written, result.notes) == (local.bytes_written, local.notes)
    if to in ("solo", "npz"):
        assert rows_of(f"{bucket}/out/train") == rows_of(local.destination / "train")


def test_files_that_an_export_renames_at_its_end(s3, bucket, tmp_path):
    data = holed_video(tmp_path / "data", [3, 35])
    local = gtpipe.convert(data, tmp_path / "local", to="mot").destination
    gtpipe.convert(data, bucket, to="mot")
    assert exported(s3.download(bucket, tmp_path / "copy")) == exported(local)


def test_a_file_too_large_for_the_store_to_copy(s3, stored, bucket, tmp_path, proxy, monkeypatch):
    monkeypatch.setattr(bucket_storage, "_LARGEST_COPY", 0)
    local = gtpipe.convert(stored, tmp_path / "local", to="coco").destination
    gtpipe.convert(stored, bucket, to="coco")
    assert not [each for each in proxy.requests if each.headers.get("x-amz-copy-source", "").endswith(".json")]
    assert exported(s3.download(bucket, tmp_path / "copy")) == exported(local)


def test_a_legacy_run(s3, sample, bucket, tmp_path):
    LegacyRun(sample, tmp_path / "run").save()
    s3.upload(tmp_path, bucket)
    json_folder = next((tmp_path / "run").glob("Dataset*")).name
    assert rows_of(f"{bucket}/run") == rows_of(f"{bucket}/run/{json_folder}") == rows_of(tmp_path / "run")


def test_files_of_tensors(s3, bucket, tmp_path):
    values = np.random.default_rng(0).random((5, 200, 100), np.float32)
    table = pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    np.save(tmp_path / "t.npy", values)
    np.savez_compressed(tmp_path / "t.npz", t=values)
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as file:
        file.write_table(table, 2)
    (tmp_path / "t").mkdir()
    for row, value in enumerate(values):
        np.save(tmp_path / "t" / f"{row}.npy", value)
    s3.upload(tmp_path, bucket)
    for name in "t.npy", "t.npz", "t.parquet", "t.arrow", "t":
        assert np.array_equal([row["t"].numpy() for row in gtpipe.open(f"{bucket}/{name}")], values), name


def test_a_file_that_takes_several_parts(bucket, proxy):
    values = np.random.default_rng(0).integers(0, 256, (3, 7 << 20), np.uint8)
    gtpipe.write(bucket, ({"noise": each} for each in values))
    assert sum("partNumber" in request.path for request in proxy.requests) == 3
    assert np.array_equal([row["noise"].numpy() for row in gtpipe.open(bucket)], values)
    assert gtpipe.validate(bucket).ok


def test_names_with_spaces_and_accents_in_a_folder_of_runs(s3, sample, stored, bucket, tmp_path):
    name, odd = "día 1 #2 100%+日本", "é & (ü)=%20?"
    run = shutil.copytree(sample, tmp_path / "runs" / name)
    frame = next(run.glob("sequence.*/*.frame_data.json"))
    picture = json.loads(frame.read_text())["captures"][0]["filename"]
    (frame.parent / picture).rename(frame.parent / f"{odd}.png")
    frame.write_text(frame.read_text().replace(f'"{picture}"', json.dumps(f"{odd}.png")))
    shutil.copytree(sample, tmp_path / "runs" / "deeper" / name)
    s3.upload(tmp_path, bucket)
    expected = rows_of(tmp_path / "runs")
    assert rows_of(gtpipe.convert(f"{bucket}/runs/", f"{bucket}/{odd}/data").destination) == expected
    assert len(gtpipe.open([f"{bucket}/runs/{name}", stored])) == len(expected)
    gtpipe.convert(f"{bucket}/runs/{name}", f"{bucket}/{odd}/solo", to="solo")
    assert rows_of(f"{bucket}/{odd}/solo") == rows_of(gtpipe.convert(run, tmp_path / "solo", to="solo").destination)


def test_listings_of_more_than_a_thousand_objects(s3, sample, bucket, proxy):
    frame = json.loads(next(sample.glob("sequence.*/*.frame_data.json")).read_text())
    camera = {key: value for key, value in frame["captures"][0].items() if key not in ("annotations", "filename")}
    keys = [(sequence, step) for sequence in range(150) for step in range(1 + (sequence == 77))]
    for sequence, step in keys:
        content = json.dumps({"sequence": sequence, "step": step, "captures": [camera]}).encode()
        s3.put(f"{bucket}/sequence.{sequence}/step{step}.frame_data.json", content)
    # These come first in their folders, so that pages end between them and the frames.
    for sequence, count in [(77, 1010), *((each, 7) for each in range(150) if each != 77)]:
        for number in range(count):
            s3.put(f"{bucket}/sequence.{sequence}/other{number}", b"")
    data = gtpipe.open(bucket, columns=[])
    assert list(zip(*data.table().select(["sequence", "step"]).to_pydict().values(), strict=True)) == keys
    assert sum("list-type" in request.path for request in proxy.requests) < 15


def test_more_than_a_thousand_leftovers_are_told_from_a_users_file_and_removed(s3, bucket):
    for number in range(1010):
        s3.put(f"{bucket}/captures/{number:06}-{0:016}.parquet", b"")
    s3.put(f"{bucket}/zz.txt", b"mine")
    with pytest.raises(DestinationExistsError, match=r"holds zz\.txt"):
        gtpipe.write(bucket, [{"n": 1}], overwrite=True)
    s3.delete(f"{bucket}/zz.txt")
    gtpipe.write(bucket, [{"n": 1}], overwrite=True)
    assert len(s3.keys(bucket)) == 2


@pytest.mark.parametrize("first", ["arrow", "npz"])
@pytest.mark.parametrize("second", ["arrow", "npz"])
def test_overwrite(s3, bucket, tmp_path, first, second):
    gtpipe.write(bucket, ({"n": np.int32([n])} for n in range(3)), to=first)
    with pytest.raises(DestinationExistsError, match="`overwrite=True`"):
        gtpipe.write(bucket, [{"n": 1}], to=second)
    with pytest.raises(UsageError, match="holds the source"):
        gtpipe.convert(bucket, bucket, overwrite=True)
    gtpipe.write(bucket, [{"n": np.int32([7])}], to=second, overwrite=True)
    assert [row["n"].numpy().tolist() for row in gtpipe.open(bucket)] == [[7]]
    local = gtpipe.write(tmp_path / "out", [{"n": np.int32([7])}], to=second).destination
    assert len(s3.keys(bucket)) == sum(map(Path.is_file, local.rglob("*"))) + (second == "npz")
    gtpipe.write(s3.download(bucket, tmp_path / "copy"), [{"n": 1}], overwrite=True)


def test_info(in_bucket, stored):
    facts, local = (json.loads(run("info", src, "--json")) for src in (in_bucket, stored))
    assert facts == local | {"path": in_bucket}


def test_the_other_commands(s3, in_bucket, solo_in_bucket, stored, bucket, tmp_path):
    assert gtpipe.validate(in_bucket) == gtpipe.validate(stored)
    run("validate", solo_in_bucket)
    for command, name in ("preview", "a b.png"), ("report", "a b.html"):
        assert f"{bucket}/{name}" in run(command, in_bucket, f"{bucket}/{name}")
    assert s3.get(f"{bucket}/a b.html") == gtpipe.report(stored, tmp_path / "local.html").read_bytes()
    assert s3.get(f"{bucket}/a b.png").startswith(b"\x89PNG")
    run("preview", stored, f"{bucket}/a b.png")
    s3.put(f"{bucket}/mine.html", b"<p>")
    with pytest.raises(DestinationExistsError, match="is no report"):
        gtpipe.report(stored, f"{bucket}/mine.html")


def test_the_top_of_a_bucket_is_a_folder(s3, bucket):
    top, _, name = bucket.rpartition("/")
    s3.put(f"{bucket}/a", b"1")
    assert name in names_in(as_location(top, "src"))
    assert f"{name}/a" in storage_at(as_location(top, "src")).list()


def test_a_url_as_users_give_it(in_bucket, stored):
    for src in Path(in_bucket), in_bucket.replace("s3:", "S3:") + "/", in_bucket.replace("/", "\\"):
        assert len(gtpipe.open(src)) == len(gtpipe.open(stored))
    with pytest.raises(MissingPathError, match=f"Did you mean '{in_bucket}'"):
        gtpipe.open(in_bucket + "a")


@pytest.mark.parametrize("name", ["metadata/identity/7", "Invalid paths", "InvalidCertificate", "status code: 500"])
def test_a_name_that_reads_like_an_error(bucket, name):
    gtpipe.write(f"{bucket}/{name}", [{"x": 1}])
    assert len(gtpipe.open(f"{bucket}/{name}")) == 1


def test_missing_and_damaged_objects(s3, sample, stored, bucket, tmp_path):
    run = shutil.copytree(sample, tmp_path / "solo")
    missing, cut, empty = sorted(run.glob("sequence.*/*.exr"))[::5][:3]
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-50])
    empty.write_bytes(b"")
    s3.upload(run, f"{bucket}/solo")
    local, found = gtpipe.validate(run).findings, gtpipe.validate(f"{bucket}/solo").findings
    assert [each.message.replace(bucket, str(tmp_path)) for each in found] == [each.message for each in local]

    data = s3.upload(stored, f"{bucket}/data")
    file = next(f"{data}/{key}" for key in s3.keys(data) if key.startswith("tensors/rgb/"))
    content = s3.get(file)
    for changed, cause in (content[:10], "it has 10 bytes"), (content[::-1], "checksum"):
        s3.put(file, changed)
        with pytest.raises(DataError, match=f"{file} is damaged.*{cause}"):
            gtpipe.open(data)[0]["rgb"]
    s3.delete(file)
    with pytest.raises(DataError, match=f"{file} is missing"):
        gtpipe.open(data)[0]["rgb"]


def test_only_what_is_used_is_fetched_and_neighbours_share_a_request(in_bucket, proxy):
    data = gtpipe.open(in_bucket)
    assert len([row["boxes2d"] for row in data]) > 2
    assert not [each for each in proxy.requests if "/tensors/" in each.path]
    proxy.reset()
    assert len([row["instance"] for row in data]) == len(data)
    assert [each.path.split("/")[-2] for each in proxy.requests] == ["instance"]


def test_a_pickled_source_reads_on(in_bucket, solo_in_bucket, stored):
    expected = gtpipe.open(stored)[1]["rgb"].numpy().tobytes()
    for src in in_bucket, solo_in_bucket:
        assert pickle.loads(pickle.dumps(gtpipe.open(src)))[1]["rgb"].numpy().tobytes() == expected


def test_a_data_loaders_forked_workers(in_bucket, solo_in_bucket, stored):
    torch = pytest.importorskip("torch")
    from gtpipe.torch import Dataset

    both = torch.utils.data.ConcatDataset([Dataset(src, columns=["rgb"]) for src in (in_bucket, solo_in_bucket)])
    loader = torch.utils.data.DataLoader(both, None, num_workers=1, multiprocessing_context="fork", timeout=60)
    assert np.array_equal([item["rgb"] for item in loader], [row["rgb"].numpy() for row in gtpipe.open(stored)] * 2)


def test_a_forked_process_writes(bucket, in_bucket):
    values = np.random.default_rng(0).integers(0, 256, 9 << 20, np.uint8)
    child = multiprocessing.get_context("fork").Process(
        target=gtpipe.write, args=(bucket, [{"t": values}]), daemon=True
    )
    child.start()
    child.join(60)
    assert np.array_equal(gtpipe.open(bucket)[0]["t"].numpy(), values)


def test_googles_client_reads_through_the_part_of_its_api_that_s3_shares(
    solo_in_bucket, in_bucket, stored, proxy, monkeypatch
):
    # Only reading: to write, the client wants a token whatever it is told. If it asks for one, it asks the proxy.
    monkeypatch.setenv("GOOGLE_BASE_URL", proxy.endpoint)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    for name in "GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP":
        monkeypatch.setenv(name, proxy.endpoint.removeprefix("http://"))
    for url in solo_in_bucket, in_bucket:
        assert rows_of(url.replace("s3:", "gs:")) == rows_of(stored)
    assert all(request.path.startswith("/frames") for request in proxy.requests)


@pytest.fixture(scope="module")
def farm(s3, sample):
    """Twenty runs of one frame."""
    url, frame = s3.new_url(), json.loads((sample / "sequence.0" / "step0.frame_data.json").read_text())
    camera = {key: value for key, value in frame["captures"][0].items() if key not in ("annotations", "filename")}
    for number in range(20):
        s3.put(f"{url}/run{number}/sequence.0/step0.frame_data.json", json.dumps({"captures": [camera]}).encode())
    return url


@pytest.mark.parametrize("is_listed", [False, True])
def test_many_runs_share_their_connections_on_a_worker(farm, is_listed, monkeypatch):
    def elsewhere(function, items):
        return (pickle.loads(pickle.dumps(function(pickle.loads(pickle.dumps(item))))) for item in items)

    with distributed_map.using(elsewhere, 2):
        sent = pickle.dumps(find_sources([f"{farm}/run{n}" for n in range(20)] if is_listed else farm).open().source)
    gc.collect()
    monkeypatch.setattr(bucket_module, "requests_to", clients := mock.Mock(wraps=bucket_module.requests_to))
    assert len(pickle.loads(sent).read(range(20), ["camera"])) == 20
    assert clients.call_count == 1


@pytest.mark.parametrize("is_listed", [False, True])
def test_finding_runs_lists_none_of_them_whole(farm, is_listed, proxy, monkeypatch):
    monkeypatch.setattr(Listings, "_with_neighbours", lambda *_: None)  # as if each filled a page
    runs = sorted(f"{farm}/run{number}" for number in range(20))
    assert list(map(str, find_sources(runs if is_listed else farm).paths)) == runs
    # One with a delimiter would go on for as long as there are sequences.
    about_one = [request.path for request in proxy.requests if "/run7/" in request.path]
    assert 0 < len(about_one) <= 2 and not any("delimiter" in each for each in about_one)


def test_an_export_beside_its_run_is_no_run(s3, sample, bucket):
    gtpipe.convert(s3.upload(sample, f"{bucket}/run"), f"{bucket}/export", to="solo")
    assert list(map(str, find_sources(bucket).paths)) == [f"{bucket}/run"]
