"""Appending a source as it grows, in any order, gives the rows of converting it whole."""

import shutil

import numpy as np
import pytest
import renderer_runs
from photo_sets import box_of, coco, photo, voc_xml, write
from small_runs import write_solo

import gtpipe
from gtpipe.errors import ArgumentError, GtpipeWarning

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

FLIP = [{"use": "flip"}]
NAMES = [
    *(f"{number}_cam.jpg" for number in range(5)),
    *(f"a_jpg.rf.{digit * 32}.jpg" for digit in "0af"),
    *("IMG_3.jpg", "IMG_3.JPEG", "IMG_03.jpg", "IMG_3.png"),
]


@pytest.fixture(params=["convert", "process"])
def add(request):
    def run(source, data, **options):
        if request.param == "convert":
            return gtpipe.convert(source, data, append=True, **options)
        return gtpipe.process(source, data, FLIP, backend="cpu", append=True, **options)

    return run


def photos(root, chosen):
    for at in chosen:
        photo(root / NAMES[at])


def yolo(root, chosen, width=0.2):
    photos(root / "images", chosen)
    for at in chosen:
        write(root / "labels" / f"{NAMES[at]}.txt", f"{at % 2} 0.5 0.5 {width + at / 50} 0.5")
    write(root / "classes.txt", "cat\ndog")


def renumbered_coco(root, chosen):
    photos(root, chosen)
    coco(root, [[{"bbox": [1, 2, 3 + at, 4]}] for at in chosen[::-1]], names=[NAMES[at] for at in chosen[::-1]])


def voc(root, chosen):
    photos(root / "JPEGImages", chosen)
    for at in chosen:
        write(root / "Annotations" / f"{NAMES[at]}.xml", voc_xml([(f"class {at % 3}", 1, 2, 9 + at, 9)]))


def rendered(make, files_of):
    def grow(root, chosen):
        if not (whole := root.with_name("all") / "source").exists():
            make(whole, sequences=len(NAMES) // 2)
        absent = set(range(len(NAMES) // 2)) - {at // 2 for at in chosen}
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(whole, root, ignore=shutil.ignore_patterns(*map(files_of.format, absent)))

    return grow


SOURCES = {
    "photos": photos,
    "yolo": yolo,
    "coco": renumbered_coco,
    "voc": voc,
    "solo": rendered(lambda root, **size: write_solo(root, ["boxes"], top_files=False, **size), "sequence.{}"),
    "kubric": rendered(renderer_runs.kubric, "{}"),
    "blenderproc": rendered(renderer_runs.blenderproc, "{}"),
    "bop": rendered(renderer_runs.bop, "{:06}"),
    "replicator": rendered(renderer_runs.replicator, "*_{}_0000.*"),
}


def contents(data):
    return [
        (
            [row.get(name) for name in ("run", "sequence", "step", "sensor", "file")],
            row["rgb"].numpy().tobytes(),
            [(box["label"], box_of(box)) for box in row.get("boxes2d") or ()],
        )
        for row in gtpipe.open(data)
    ]


@pytest.mark.parametrize("format", SOURCES)
def test_growing_subsets_give_the_whole(format, add, tmp_path):
    source, data = tmp_path / "source", tmp_path / "data"
    # What sorts first comes late.
    order = [*np.random.default_rng(list(format.encode())).permutation(range(2, len(NAMES))).tolist(), 0, 1]
    for size in 2, 7, len(NAMES):
        SOURCES[format](source, order[:size])
        add(few_columns(source), data, split="train=0.5,val=0.5" if size > 7 else None)
    add(few_columns(source), tmp_path / "whole")
    assert contents(data) == contents(tmp_path / "whole") and len(gtpipe.open(data)) == len(gtpipe.open(source))
    splits = {(row["sequence"], row["split"] or "train") for row in gtpipe.open(data).table().to_pylist()}
    assert len(splits) == len(dict(splits))


def few_columns(source):
    """Leave out the renderers' many columns, whose kernels would take long to compile."""
    columns = gtpipe.open(source).columns
    return source if "file" in columns else gtpipe.open(source, columns=[*{"rgb", "boxes2d"}.intersection(columns)])


def test_a_key_is_the_photos_own(tmp_path):
    photos(tmp_path / "all", range(len(NAMES)))
    keys = {row["file"]: (row["sequence"], row["step"]) for row in gtpipe.open(tmp_path / "all")}
    for at, name in enumerate(NAMES):
        photos(tmp_path / str(at), [at])
        (row,) = gtpipe.open(tmp_path / str(at))
        assert (row["sequence"], row["step"]) == keys[name]
    assert keys["IMG_3.jpg"][1] == 0 and len({keys[name][0] for name in NAMES[5:]}) == 2


@pytest.mark.parametrize("format", ["yolo", "kubric"])
def test_a_folder_that_was_renamed_and_has_grown(format, add, tmp_path):
    SOURCES[format](tmp_path / "before", [4, 6, 8, 10])
    add(few_columns(tmp_path / "before"), tmp_path / "data")
    SOURCES[format](tmp_path / "after", [0, 2, 4, 6, 8, 10])
    assert add(few_columns(tmp_path / "after"), tmp_path / "data").written == 2


def test_parts_that_were_added_apart_are_all_found(add, tmp_path):
    for chosen, written in ([0, 1], 2), ([2, 3], 2), ([0, 1, 2, 3, 4], 1):
        shutil.rmtree(tmp_path / "source", ignore_errors=True)
        photos(tmp_path / "source", chosen)
        assert add(tmp_path / "source", tmp_path / "data").written == written


def test_other_photos_of_the_same_names_are_added(add, tmp_path):
    photos(source := tmp_path / "source", range(5))
    add(source, tmp_path / "data")
    for name in NAMES[:5]:
        photo(tmp_path / f"other {name}").replace(source / name)
    assert [add(source, tmp_path / "data").written for _ in range(2)] == [5, 0]


def test_any_photo_that_was_replaced_stops_the_job(tmp_path):
    yolo(source := tmp_path / "source", range(6))
    gtpipe.convert(source, tmp_path / "data")
    for at, name in enumerate(NAMES[:6]):
        photo(tmp_path / "other.jpg").replace(source / "images" / name)
        write(source / "labels" / f"{name}.txt", "0 0.1 0.1 0.1 0.1")
        with pytest.raises(ArgumentError, match=f"{name} is not the capture that is stored"):
            gtpipe.convert(source, tmp_path / "data", append=True)
        yolo(source, [at])


def test_corrected_labels_are_passed_over_with_a_warning(tmp_path):
    yolo(source := tmp_path / "source", range(11))
    stored = contents(gtpipe.convert(source, tmp_path / "data").destination)
    yolo(source, range(12), width=0.3)
    with pytest.warns(GtpipeWarning, match="11 capture.s. have other labels"):
        assert gtpipe.convert(source, tmp_path / "data", append=True).written == 1
    assert [row for row in contents(tmp_path / "data") if not row[0][-1].endswith(".png")] == stored


def test_a_photo_that_moved_to_another_split_stops_the_job(tmp_path):
    photos(tmp_path / "source/train", range(5))
    photos(tmp_path / "source/val", [8])
    gtpipe.convert(tmp_path / "source", tmp_path / "data")
    (tmp_path / "source/train/1_cam.jpg").replace(tmp_path / "source/val/1_cam.jpg")
    with pytest.raises(ArgumentError, match=r"1_cam\.jpg is in 'val', but the dataset has it in 'train'"):
        gtpipe.convert(tmp_path / "source", tmp_path / "data", append=True)


def test_processed_rows_that_cannot_be_compared_stop_the_job(tmp_path):
    def process():
        return gtpipe.process(tmp_path / "source", tmp_path / "data", FLIP, backend="cpu", append=True)

    for number in range(9):
        photo(tmp_path / f"source/{number}.jpg")
    process()
    for sampled in 0, 4, 8:
        (tmp_path / f"source/{sampled}.jpg").unlink()
    with pytest.raises(ArgumentError, match="cannot be told whether"):
        process()


@pytest.mark.parametrize("first", ["a", "c", "z"])
def test_own_tensors_must_grow_at_their_end(first, add, tmp_path):
    (source := tmp_path / "source").mkdir()
    images = np.random.default_rng(0).integers(0, 256, (4, 40, 60, 3), np.uint8)
    for name, image in zip("bde", images, strict=False):
        np.savez(source / f"{name}.npz", rgb=image)
    add(source, tmp_path / "data")
    np.savez(source / f"{first}.npz", rgb=images[3])
    if first == "z":
        assert add(source, tmp_path / "data").written == 1
    else:
        with pytest.raises(ArgumentError, match="Nothing was added"):
            add(source, tmp_path / "data")
