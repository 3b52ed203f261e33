import json

import numpy as np
import pytest
import xxhash
import yaml
from PIL import Image
from small_runs import Rectangle, write_solo

import gtpipe
from gtpipe.errors import PipelineError, UsageError
from gtpipe.perception.labels.class_lists import read_classes
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.model.schema import LabelTable

# Every frame shows a crate, whose id is 1, and then a cone, whose id is 3. The barrel and the truck are never shown.
ORDER = ["cone", "zebra", "truck", "crate", "barrel"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("classes") / "whole", ["boxes", "instance", "semantic"])


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    return write_solo(tmp_path_factory.mktemp("classes") / "killed", ["boxes", "instance"], top_files=False)


def exported(source, folder, to, steps=None, **options):
    gtpipe.process(source, folder / to, steps, to=to, split="train=1", backend="cpu", overwrite=True, **options)
    return folder / to


def yolo(source, folder, steps=None, **options):
    """The class numbers of the first frame's objects, and the names in data.yaml."""
    out = exported(source, folder, "yolo", steps, **options)
    numbers = [int(line.split()[0]) for line in min(out.glob("labels/*/*.txt")).read_text().splitlines()]
    settings = yaml.safe_load((out / "data.yaml").read_text())
    assert list(settings["names"]) == list(range(settings["nc"]))
    return numbers, list(settings["names"].values())


def coco(source, folder, steps=None, **options):
    content = json.loads(min(exported(source, folder, "coco", steps, **options).glob("annotations/*")).read_text())
    categories = {each["name"]: each["id"] for each in content["categories"]}
    return [each["category_id"] for each in content["annotations"][:2]], categories


def targets(source, steps=None, **options):
    batches = pytest.importorskip("gtpipe.torch").batches
    batch = next(iter(batches(source, steps, backend="cpu", shuffle=False, **options)))
    return batch.targets()[0]["labels"].tolist()


def remap(**keys):
    return [{"use": "remap_labels", **keys}]


def test_a_run_without_definitions_has_the_numbers_of_the_whole_run(whole, killed, tmp_path):
    assert yolo(whole, tmp_path) == ([0, 2], ["crate", "barrel", "cone", "truck"])
    assert yolo(killed, tmp_path) == ([0, 2], ["crate", "unused_1", "cone"])
    assert coco(killed, tmp_path) == ([1, 3], {"crate": 1, "cone": 3})
    assert targets(killed) == targets(whole) == [1, 3]


@pytest.mark.parametrize("top_files", [True, False])
def test_ids_that_count_from_0_give_the_same_numbers(tmp_path, top_files):
    run = write_solo(tmp_path / "run", ["boxes"], labels={"crate": 0, "barrel": 1, "cone": 2}, top_files=top_files)
    assert (yolo(run, tmp_path)[0], coco(run, tmp_path)[0]) == ([0, 2], [1, 3])


def test_the_ids_of_remap_labels_are_the_numbers_everywhere(killed, tmp_path):
    steps = remap(ids={"crate": 5, "cone": 2, "barrel": 6})
    numbers, names = yolo(killed, tmp_path, steps)
    assert numbers == [5, 2] and [names[2], *names[5:]] == ["cone", "crate", "barrel"]
    assert coco(killed, tmp_path, steps) == ([5, 2], {"cone": 2, "crate": 5, "barrel": 6})
    assert targets(killed, steps) == [5, 2]


def test_renumbering_from_0_leaves_the_background_its_number(killed):
    assert targets(killed, remap(renumber_from=0)) == [2, 1]
    assert targets(killed, remap(renumber_from=10)) == [11, 10]


@pytest.mark.parametrize("keys", [{"ids": {"creat": 7, "cone": 8}}, {"drop": "crates"}, {"rename": {"crat": "box"}}])
def test_a_misspelt_class_is_not_taken_for_an_absent_one(killed, keys):
    with pytest.raises(PipelineError, match="Did you mean 'crate'"):
        gtpipe.batches(killed, remap(**keys))


def test_a_class_that_was_not_seen_can_be_dropped_or_renamed(killed):
    assert targets(killed, remap(drop="barrel", rename={"truck": "lorry"})) == [1, 3]


@pytest.mark.parametrize("run", ["whole", "killed"])
def test_pinned_classes_have_their_numbers_everywhere(request, run, tmp_path):
    run = request.getfixturevalue(run)
    assert yolo(run, tmp_path, classes=ORDER) == ([3, 0], ORDER)
    assert coco(run, tmp_path, classes=",".join(ORDER)) == ([4, 1], {name: at for at, name in enumerate(ORDER, 1)})
    assert targets(run, classes=ORDER) == [4, 1]
    mask = np.asarray(Image.open(min(exported(run, tmp_path, "images", classes=ORDER).glob("**/masks/**/*.png"))))
    assert (mask[0, 0], mask[10, 10], mask[20, 45]) == (0, 4, 1)


def test_pinned_masks_reach_batches_and_their_one_hot_planes(whole):
    batch = next(iter(gtpipe.batches(whole, [{"use": "one_hot"}], classes=ORDER, backend="cpu", shuffle=False)))
    mask, planes = batch["semantic"].numpy()[0], batch["one_hot"].numpy()[0]
    assert (mask[0, 0], mask[10, 10], mask[20, 45]) == (0, 4, 1)
    assert len(planes) == 6 and np.array_equal(planes.argmax(0), mask)


def test_classes_are_pinned_by_their_new_names(whole, tmp_path):
    steps = remap(rename={"crate": "box", "barrel": "box"}, drop="truck")
    assert yolo(whole, tmp_path, steps, classes="Cone, box") == ([1, 0], ["Cone", "box"])


def test_classes_that_only_the_list_has_stay_apart_from_the_datas_own(whole, killed, tmp_path):
    gtpipe.convert(killed, tmp_path / "pinned", classes=ORDER)
    assert own_classes(gtpipe.open(tmp_path / "pinned").schema["boxes2d"]) == {"crate", "cone"}
    assert own_classes(gtpipe.open([tmp_path / "pinned", whole]).schema["boxes2d"]) == set(ORDER) - {"zebra"}
    assert yolo(tmp_path / "pinned", tmp_path, classes="cone,crate")[0] == [1, 0]


def test_pinning_changes_no_image(whole, tmp_path):
    def images(folder, **options):
        return [path.read_bytes() for path in sorted(exported(whole, folder, "yolo", **options).glob("images/*/*"))]

    assert images(tmp_path / "a", classes=ORDER) == images(tmp_path / "b") != []


def test_a_class_that_the_list_lacks_is_refused(whole, tmp_path):
    with pytest.raises(PipelineError, match=r"lacks 'crate'.*'creat' a misspelling"):
        yolo(whole, tmp_path, classes="cone,truck,creat,barrel")


def test_a_list_need_not_have_the_classes_of_a_mask_that_is_not_exported(tmp_path):
    def scene(number):
        return [Rectangle(1, "crate", (4, 5, 20, 12)), Rectangle(2, "floor", (0, 40, 64, 8))]

    run = write_solo(tmp_path / "run", ["boxes", "semantic"], scene=scene, labels={"crate": 1})
    assert yolo(run, tmp_path, classes="cone,crate")[0] == [1]
    with pytest.raises(PipelineError, match="lacks 'floor' of 'semantic'"):
        gtpipe.convert(run, tmp_path / "data", classes="cone,crate")


@pytest.mark.parametrize("to", ["arrow", "solo", "npz"])
@pytest.mark.parametrize(
    ("steps", "classes", "numbers"),
    [(None, None, [0, 2]), (None, ORDER, [3, 0]), (remap(ids={"crate": 7}), None, [7, 3])],
)
def test_the_numbers_survive_storage(killed, tmp_path, to, steps, classes, numbers):
    gtpipe.process(killed, tmp_path / "kept", steps, to=to, classes=classes, backend="cpu")
    assert yolo(tmp_path / "kept", tmp_path)[0] == numbers


def test_pinned_masks_survive_solo(whole, tmp_path):
    again = gtpipe.open(gtpipe.convert(whole, tmp_path / "solo", to="solo", classes=ORDER).destination)
    assert again.labels("semantic") == dict(enumerate(ORDER, 1))
    assert again[0]["semantic"].numpy()[10, 10] == 4


@pytest.mark.parametrize(
    ("to", "file"),
    [("yolo", ""), ("yolo", "data.yaml"), ("coco", "export.json"), ("coco", "annotations/*"), ("voc", "")],
)
def test_an_earlier_export_pins_the_numbers(whole, killed, tmp_path, to, file):
    earlier = exported(whole, tmp_path / "earlier", to, classes=ORDER)
    assert yolo(killed, tmp_path, classes=min(earlier.glob(file)) if file else str(earlier)) == ([3, 0], ORDER)


@pytest.mark.parametrize("ids", [{"cone": 1, "crate": 90}, {"cone": 0, "crate": 4}])
def test_the_category_ids_of_a_coco_file_are_kept(killed, tmp_path, ids):
    path = tmp_path / "instances.json"
    path.write_text(json.dumps({"categories": [{"id": id_, "name": name} for name, id_ in ids.items()]}))
    assert coco(killed, tmp_path, classes=path) == ([ids["crate"], ids["cone"]], ids)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "\ufeffno \r\ncafé\r\n007\r\n\r\n".encode()),
        ("classes.txt", "# my classes\nno\ncafé\n007".encode("utf-16")),
        ("classes.csv", "no, café, 007\n".encode()),
        ("DATA.YML", "names: [no, café, 007]".encode()),
        ("data.yaml", "nc: 3\nnames:\n  2: 007\n  0: no\n  1: café\n".encode()),
        ("names.json", b'["no", "caf\\u00e9", "007"]'),
    ],
)
def test_class_files_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_classes(str(tmp_path / name)).ids == {"no": 1, "café": 2, "007": 3}


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"cat\ndog\ncat", "2 classes have the name 'cat'"),
        ("a.txt", b"cat\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", b"\n", "names no class"),
        ("a.txt", b"x" * 5_000_000, "limit"),
        ("a.yaml", b"names: [cat", "not valid YAML"),
        ("a.yaml", b"nc: 2", "no 'names'"),
        ("a.yaml", b"names: [[cat]]", "not a string"),
        ("a.yaml", b"names: " + b"[" * 2000, "deeply"),
        ("a.json", b'{"categories": [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]}', "have the number 1"),
        ("a.json", b'{"images": []}', "neither 'categories'"),
        ("a.txt", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_class_file_is_named_with_its_fault(tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{words}"):
        read_classes(str(tmp_path / name))


def test_the_examples_agree_on_the_numbers(stored, feed):
    tables = [gtpipe.batches(stored, path).schema.get("boxes2d") for path in feed.parent.glob("*.toml")]
    tables = [(column.labels, column.label_table) for column in tables if column]
    assert len(tables) > 2 and all(table == tables[0] for table in tables)


def as_first_released(dataset):
    """Take out of the manifest the fields that the first release did not write."""
    [path] = dataset.glob("manifest/*")
    fields = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in ("format", "checksum")}
    for column in fields["columns"]:
        for key in ("label_table", "camera", "mask", "tight", "derived_from", "superseded_by"):
            del column[key]
    body = json.dumps(fields)[1:].encode()
    path.write_bytes(f'{{"format":"gtpipe","checksum":"{xxhash.xxh3_64_hexdigest(body)}",\n'.encode() + body)
    return dataset


@pytest.mark.parametrize(
    ("run", "steps", "table"),
    [
        ("whole", None, LabelTable.DECLARED),
        ("killed", None, LabelTable.SEEN),
        ("killed", remap(ids={"crate": 7}), LabelTable.EXACT),
        ("killed", remap(renumber_from=0), LabelTable.DECLARED),
    ],
)
def test_an_older_dataset_gets_its_label_table_from_its_provenance(request, tmp_path, run, steps, table):
    gtpipe.process(request.getfixturevalue(run), tmp_path / "data", steps, backend="cpu")
    assert gtpipe.open(as_first_released(tmp_path / "data")).schema["boxes2d"].label_table is table
