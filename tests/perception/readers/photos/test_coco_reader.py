"""COCO files, held against pycocotools."""

import json
import pickle
import shutil

import numpy as np
import pytest
from photo_sets import CATEGORIES, HEIGHT, WIDTH, box_of, by_gtpipe, by_pycocotools, coco, photo, rectangle, write
from PIL import Image

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.labels import run_lengths

mask_api = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def rle(mask, is_packed=True):
    if is_packed:
        counts = mask_api.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    else:
        pixels = mask.T.ravel()
        counts = np.diff(np.flatnonzero(np.diff(pixels, prepend=False)), prepend=0, append=len(pixels)).tolist()
    y, x = np.nonzero(mask)
    box = [int(each) for each in (x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1)]
    return {"bbox": box, "segmentation": {"size": list(mask.shape), "counts": counts}}


@pytest.fixture(scope="module")
def tangled(tmp_path_factory):
    """Polygons, both forms of RLE and a crowd, which all overlap. One object is wholly inside another."""
    rng = np.random.default_rng(0)
    speckles = [np.pad(rng.random((20, 30)) < 0.6, ((at, 20 - at), (2 * at, 30 - 2 * at))) for at in (0, 5, 12)]
    two_parts = {"bbox": [4, 4, 46, 30], "segmentation": [[4, 4, 30, 4, 4, 34], [20, 4, 50, 34, 20, 34]]}
    first = [rectangle(10, 8, 30, 20), rectangle(15, 10, 5, 5, category_id=5), two_parts, rle(speckles[0])]
    first += [rle(speckles[1], is_packed=False), rle(speckles[2], is_packed=False) | {"iscrowd": 1}]
    return coco(tmp_path_factory.mktemp("tangled"), [first, [], [rectangle(0, 0, WIDTH, HEIGHT)]])


def test_random_polygons_fill_the_pixels_that_pycocotools_fills():
    rng = np.random.default_rng(0)
    for trial in range(300):
        points = np.round(rng.uniform(-10, 70, (rng.integers(3, 9), 2)), trial % 3)
        [expected] = mask_api.frPyObjects([points.ravel().tolist()], HEIGHT, WIDTH)
        edges = run_lengths.united([run_lengths.of_coco_polygon(points, (HEIGHT, WIDTH))])
        counts = run_lengths.unpacked_counts(expected["counts"].decode())
        np.testing.assert_array_equal(edges, run_lengths.of_counts(counts, (HEIGHT, WIDTH)))
        filled = edges.searchsorted(np.arange(HEIGHT * WIDTH), "right") % 2
        np.testing.assert_array_equal(filled.reshape(WIDTH, HEIGHT).T, mask_api.decode(expected))


@pytest.mark.parametrize("name", ["tangled", "coco_sharks", "blenderproc_coco"])
def test_it_reads_the_objects_that_pycocotools_reads(name, request):
    root = (
        request.getfixturevalue(name).parent
        if name == "tangled"
        else request.getfixturevalue("real_data") / "other" / name
    )
    expected = {image: own for file in root.rglob("*.json") for image, own in by_pycocotools(file).items()}
    np.testing.assert_equal(
        {row["file"]: by_gtpipe(row) for row in pickle.loads(pickle.dumps(gtpipe.open(root)))}, expected
    )
    assert gtpipe.validate(root, workers=1).ok


def test_the_numbers_of_the_samples(real_data):
    sharks = gtpipe.open(real_data / "other/coco_sharks")
    assert (len(sharks), len(sharks.objects()), sum(len(row["instances"] or ()) for row in sharks)) == (10, 60, 17)
    assert sharks.labels("boxes2d") == {1: "fish", 2: "primary", 3: "shark"}
    assert gtpipe.info(sharks)["splits"] == {"train": 7, "val": 2, "test": 1}
    first = gtpipe.open(real_data / "other/blenderproc_coco")[0]
    y, x = np.nonzero(first["instance"].numpy() == first["boxes2d"][0]["instance_id"])
    assert (x.min(), y.min(), x.max(), y.max()) == (117, 107, 182, 148)
    assert box_of(first["boxes2d"][0]) == [117, 107, 66, 42] and len(first["instances"]) == 4


def exported(folder):
    """The objects of an export's images, in the order of the source's rows."""
    found = {image: own for file in folder.glob("annotations/*.json") for image, own in by_pycocotools(file).items()}
    return [
        found[json.loads(line)["file"].rpartition("/")[2]]
        for line in (folder / "sources.jsonl").read_text().splitlines()
    ]


@pytest.mark.parametrize("masks", ["polygons", "rle"])
def test_overlaps_and_crowds_lose_nothing_on_the_way_out(tangled, tmp_path, masks):
    stored = gtpipe.convert(tangled, tmp_path / "data").destination
    out = gtpipe.convert(stored, tmp_path / "out", to="coco", masks=masks).destination
    expected = list(by_pycocotools(tangled).values())
    np.testing.assert_equal(exported(out), expected)
    np.testing.assert_equal(list(map(by_gtpipe, gtpipe.open(out))), expected)
    document = json.loads((out / "annotations/instances_train.json").read_text())
    assert [(each["id"], each["name"]) for each in document["categories"]] == [(1, "cat"), (5, "dog")]
    assert [each["area"] for each in document["annotations"]] == [each[3].sum() for own in expected for each in own]


def test_the_sharks_keep_their_objects_without_masks_and_get_true_areas(real_data, tmp_path):
    out = gtpipe.convert(
        source := gtpipe.open(real_data / "other/coco_sharks"), tmp_path / "out", to="coco"
    ).destination
    for row, own in zip(source, exported(out), strict=True):
        np.testing.assert_equal([each[3] for each in own], [each[3] for each in by_gtpipe(row)])
    annotations = json.loads((file := out / "annotations/instances_train.json").read_text())["annotations"]
    pixels = [mask.sum() for own in by_pycocotools(file).values() for _, _, _, mask in own if mask is not None]
    assert pixels and [each["area"] for each in annotations if "segmentation" in each] == pixels


def test_overlaps_and_crowds_follow_a_crop_and_a_flip(tangled, tmp_path):
    steps = [{"use": "crop", "x": 12, "y": 6, "width": 30, "height": 24}, {"use": "flip"}]
    out = gtpipe.process(tangled, tmp_path / "out", steps, to="coco", backend="cpu").destination
    for before, after in zip(by_pycocotools(tangled).values(), exported(out), strict=True):
        expected = [(name, is_crowd, mask[6:30, 12:42][:, ::-1]) for name, _, is_crowd, mask in before]
        np.testing.assert_equal([(name, is_crowd, mask) for name, _, is_crowd, mask in after], expected)
        for _, (x, y, width, height), _, mask in after:
            assert mask[int(y) : int(y + height), int(x) : int(x + width)].sum() == mask.sum()


def test_a_removed_object_leaves_the_pixels_that_it_shared_to_those_that_stay(tmp_path):
    objects = [rectangle(0, 0, 20, 20), rectangle(10, 10, 20, 20), rectangle(25, 25, 10, 10, category_id=5)]
    steps = [{"use": "filter_objects", "exclude": "cat"}]
    [row] = gtpipe.open(gtpipe.process(coco(tmp_path, [objects]), tmp_path / "out", steps, backend="cpu").destination)
    [(name, _, _, mask)] = by_gtpipe(row)
    assert name == "dog" and mask[25:35, 25:35].all() and mask.sum() == 100 == np.count_nonzero(row["instance"].numpy())


@pytest.mark.parametrize("to", ["yolo", "yolo-seg", "voc"])
def test_a_crowd_is_no_object_of_other_formats(tangled, tmp_path, to):
    result = gtpipe.convert(tangled, tmp_path / "out", to=to, split="train=1")
    assert [len(row["boxes2d"]) for row in gtpipe.open(result.destination)] == [5, 0, 1]
    assert any("does not carry" in note and "crowds" in note for note in result.notes)


def test_a_crowd_has_fields_of_its_own_in_the_table_of_objects(tangled):
    objects = gtpipe.open(tangled)[:1].objects()
    assert objects["x"].is_valid().to_pylist() == objects["crowds_x"].is_null().to_pylist() == [True] * 5 + [False]


def test_targets_have_whole_masks_and_no_crowd(tangled):
    pytest.importorskip("torch")
    import gtpipe.torch

    [batch] = gtpipe.torch.batches(tangled, batch_size=3, shuffle=False, backend="cpu")
    for target, own in zip(batch.targets(masks=True), by_pycocotools(tangled).values(), strict=True):
        np.testing.assert_equal(list(target["masks"].numpy()), [mask for _, _, is_crowd, mask in own if not is_crowd])
    assert batch.targets()[0]["labels"].tolist() == [1, 5, 1, 1, 1]


def test_keypoints_keep_their_names_and_swap_in_a_flip(tmp_path):
    joints = {"keypoints": ["nose", "left_eye", "right_eye"], "skeleton": [[1, 2], [1, 3]]}
    posed = {"bbox": [5, 5, 20, 20], "keypoints": [15, 20, 2, 20, 10, 1, 0, 0, 0]}
    objects = [posed, {"bbox": [1, 1, 5, 5], "keypoints": [0] * 9}]
    file = coco(tmp_path, [objects], categories=[{"id": 1, "name": "person", **joints}])
    out = gtpipe.process(file, tmp_path / "out", [{"use": "flip"}], to="coco", backend="cpu").destination
    document = json.loads((out / "annotations/instances_train.json").read_text())
    assert document["categories"][0].items() >= joints.items()
    assert [each["keypoints"] for each in document["annotations"]] == [[45, 20, 2, 0, 0, 0, 40, 10, 1], [0] * 9]


def test_what_is_not_labelled_is_not_background(tmp_path):
    box = {"bbox": [30, 10, 10, 10], "segmentation": []}
    mixed, boxed, empty = gtpipe.open(coco(tmp_path, [[rectangle(0, 0, 10, 10), box], [box], []]))
    assert np.unique(mixed["instance"].numpy()[10:20, 30:40]).tolist() == [-1]
    assert boxed["instance"] is None and boxed["instances"] is None
    assert empty["boxes2d"] == [] and not empty["instance"].numpy().any()
    document = json.loads((tmp_path / "instances.json").read_text())
    del document["annotations"]
    assert [row["boxes2d"] for row in gtpipe.open(write(tmp_path / "info.json", json.dumps(document)))] == [None] * 3


def test_a_mask_without_a_box_gets_one(tmp_path):
    [row] = gtpipe.open(coco(tmp_path, [[rectangle(3, 4, 10, 12) | {"bbox": []}]]))
    assert box_of(row["boxes2d"][0]) == [3, 4, 10, 12]


def test_the_layout_of_cocos_own_download(tmp_path):
    for split, x in (("train", 1), ("val", 2)):
        photo(tmp_path / f"{split}2017/7.jpg")
        for task in ("instances", "person_keypoints"):
            coco(tmp_path, [[rectangle(x, 0, 5, 5)]], names=["7.jpg"], file=f"annotations/{task}_{split}2017.json")
    rows = [
        (row["split"], row["boxes2d"][0]["x"], row.undecoded("rgb").path.parent.name) for row in gtpipe.open(tmp_path)
    ]
    assert rows == [("train", 1, "train2017"), ("val", 2, "val2017")]
    each = [gtpipe.open(file) for file in sorted(tmp_path.glob("annotations/instances*"))]
    assert gtpipe.open(each).table() == gtpipe.open(tmp_path).table()


@pytest.mark.parametrize(
    "name",
    [
        "CAFÉ.JPG",
        "cafe\u0301.jpg",
        "café",
        "C:\\Users\\me\\images\\café.jpg",
        "/home/me/café.jpg",
        "../images/café.jpg",
    ],
)
def test_an_image_is_found_however_its_name_is_spelled(tmp_path, name):
    image = photo(tmp_path / "images/café.jpg")
    assert gtpipe.open(coco(tmp_path, [[]], names=[name]))[0].undecoded("rgb").path.samefile(image)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"image_id": 0', '"image_id": "0"').replace('"category_id": 5', '"category_id": 5.0'),
        lambda text: text.replace('"iscrowd": 0', '"iscrowd": false, "area": NaN').replace(
            f": {WIDTH},", f": {WIDTH}.0,"
        ),
        lambda text: text.replace(f', "width": {WIDTH}, "height": {HEIGHT}', ""),
    ],
)
def test_a_file_as_tools_save_it_reads_as_a_clean_one(tangled, tmp_path, saved):
    root = shutil.copytree(tangled.parent, tmp_path / "copy")
    file = write(root / tangled.name, saved(tangled.read_text()))
    np.testing.assert_equal(list(map(by_gtpipe, gtpipe.open(file))), list(by_pycocotools(tangled).values()))


def test_images_that_lie_elsewhere_are_null_until_they_are_named(tmp_path):
    image, file = photo(tmp_path / "disk/a.jpg"), coco(tmp_path / "labels", [[]], names=["a.jpg"])
    with pytest.warns(gtpipe.GtpipeWarning, match="images="):
        assert gtpipe.open(file)[0]["rgb"] is None
    assert gtpipe.open(file, images=image.parent)[0].undecoded("rgb").path == image


def test_a_split_whose_file_is_empty_is_an_error_or_listed(tmp_path):
    coco(tmp_path / "train", [[]], file="_annotations.coco.json"), write(tmp_path / "valid/_annotations.coco.json", "")
    with pytest.raises(DataError, match="the file is empty"):
        gtpipe.open(tmp_path)
    with pytest.warns(gtpipe.GtpipeWarning, match=r"Left out valid/_annotations\.coco\.json"):
        assert len(gtpipe.open(tmp_path, on_error="skip")) == 1
    with pytest.raises(DataError, match="no image that can be read"):
        gtpipe.open(tmp_path / "valid", on_error="skip")


def test_one_file_is_not_taken_for_two_images(tmp_path):
    photo(tmp_path / "0.jpg")
    with pytest.raises(DataError, match=r"both left/0\.jpg and right/0\.jpg could be"):
        gtpipe.open(coco(tmp_path, [[], []], names=["left/0.jpg", "right/0.jpg"]))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"bbox": [1, 2, 3]}, r"annotations\[0\].bbox has 3 numbers"),
        ({"bbox": "1,2,3,4"}, r"annotations\[0\].bbox"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "0.jpg cannot be read: its segmentation is neither"),
        ({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
        ({"segmentation": {"size": [4, 4], "counts": [16]}}, "RLE is for 4x4"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": [5, 10**9]}}, "do not fit"),
        ({"segmentation": {"size": [HEIGHT, WIDTH], "counts": "1 ~"}}, "compressed form"),
        ({"keypoints": [1, 2]}, "triples"),
    ],
)
def test_damage_names_the_file_and_the_cause(tmp_path, fields, cause):
    with pytest.raises(DataError, match=f"instances.json: .*{cause}"):
        dict(gtpipe.open(coco(tmp_path, [[rectangle(0, 0, 5, 5) | fields]], categories=CATEGORIES))[0])


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("labels.json", "data"),
        ("annotations/a.json", "images"),
        ("annotations/instances_default.json", "images/default"),
    ],
)
def test_a_whole_dataset_for_each_split(tmp_path, file, images):
    stored = {}
    for split, folder, width in ("train", "train", 5), ("val", "validation", 9):
        coco(tmp_path / folder, [[{"bbox": [1, 1, width, 5]}]], names=["a.png"], file=file)
        image = Image.new("RGB", (WIDTH, HEIGHT), (width,) * 3)
        image.save(write(tmp_path / folder / images / "a.png", b""))
        stored[split] = width, width
    rows = gtpipe.open(tmp_path)
    assert {row["split"]: (row["boxes2d"][0]["width"], row["rgb"].numpy().max()) for row in rows} == stored
