"""What gtpipe's own exports and written rows must still know when they are read again."""

import json
import shutil

import pytest
from small_runs import write_solo

import gtpipe
from gtpipe.errors import ArgumentError

SHARES = "train=0.6,val=0.4"
FLIP = [{"use": "flip"}]
RANDOM_FLIP = [{"use": "random_flip"}]


def splits_by_image(source):
    return {bytes(row["rgb"].buffer): row["split"] for row in gtpipe.open(source)}


def as_the_first_release_wrote_it(export):
    """It stated no split, scenes or mirroring, and its list of files had only their names."""

    def without_additions(fields):
        return {key: each for key, each in fields.items() if key == "gtpipePipelines" or not key.startswith("gtpipe")}

    for path in export.rglob("*.json"):
        content = json.loads(path.read_bytes(), object_hook=without_additions)
        path.write_text(json.dumps(content))
    names = [path.relative_to(export).as_posix() for path in export.rglob("[!.]*") if path.is_file()]
    (export / ".gtpipe-export").write_text("".join(json.dumps(name) + "\n" for name in names))
    return export


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return gtpipe.convert(write_solo(folder / "run", sequences=5), folder / "data", split=SHARES).destination


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("to", ["npz", "solo"])
def test_an_export_opens_with_its_splits(split, tmp_path, to, is_older):
    export = gtpipe.convert(split, tmp_path / "export", to=to).destination
    if is_older:
        as_the_first_release_wrote_it(export)
    expected = splits_by_image(split)
    assert sorted(expected.values()) == ["train"] * 3 + ["val"] * 2
    assert splits_by_image(export) == expected
    assert splits_by_image(export / "val") == {image: name for image, name in expected.items() if name == "val"}
    again = gtpipe.convert(export, tmp_path / "again", split=SHARES, split_seed=7).destination
    assert splits_by_image(again) == expected


def test_only_a_folder_that_gtpipe_wrote_is_taken_for_a_split(split, tmp_path):
    export = as_the_first_release_wrote_it(gtpipe.convert(split, tmp_path / "export", to="solo").destination)
    assert "split" not in gtpipe.open(shutil.copytree(export / "val", export / "test")).columns
    assert "split" not in gtpipe.open(write_solo(tmp_path / "own" / "val").parent).columns


@pytest.mark.parametrize(("steps", "is_older"), [(FLIP, False), (FLIP, True), (RANDOM_FLIP, True)])
def test_mirrored_poses_stay_known_through_solo(sample, tmp_path, steps, is_older):
    pipeline = {"step": steps, "keep": ["rgb", "boxes3d", "camera"]}
    export = gtpipe.process(gtpipe.open(sample)[:1], tmp_path / "solo", pipeline, to="solo", backend="cpu").destination
    if is_older:
        as_the_first_release_wrote_it(export)
    with pytest.raises(ArgumentError, match="mirrored"):
        gtpipe.convert(export, tmp_path / "bop", to="bop")
    assert "mirrored" not in gtpipe.open(sample).schema["boxes3d"].details


@pytest.fixture(scope="module")
def flipped(tmp_path_factory):
    """A run, and a copy of which about half the rows are flipped."""
    folder = tmp_path_factory.mktemp("flipped")
    run = write_solo(folder / "run", ["boxes"], sequences=16)
    return run, gtpipe.process(run, folder / "flipped", RANDOM_FLIP, backend="cpu").destination


@pytest.mark.parametrize(
    "arguments",
    [
        lambda data: {"rows": data},
        lambda data: {"rows": list(data)},
        lambda data: {"rows": map(dict, data), "kinds": data.schema},
        lambda data: {"rows": (dict(row, weight=1) for row in data), "kinds": {**data.schema, "weight": "integer"}},
    ],
    ids=["dataset", "rows", "schema", "extended schema"],
)
def test_a_second_random_flip_does_not_undo_the_first(flipped, tmp_path, arguments):
    def lefts(source, steps):
        batches = gtpipe.batches(source, steps, columns=["boxes2d"], batch_size=16, shuffle=False, epoch=0)
        return [batch["boxes2d"][row][0]["x"] for batch in batches for row in range(batch.size)]

    run, processed = flipped
    written = gtpipe.write(tmp_path / "written", **arguments(gtpipe.open(processed))).destination
    assert lefts(run, []) != lefts(written, RANDOM_FLIP) == lefts(processed, RANDOM_FLIP)
