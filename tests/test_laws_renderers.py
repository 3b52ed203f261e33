"""The five laws for other renderers' runs, whose ids and classes cannot be those of the other law tests."""

import json
import shutil

import numpy as np
import pytest
from law_backend import on_references  # noqa: F401
from law_sources import RENDERERS, fresh, processed, scene, seeded, solo
from law_steps import GEOMETRIC, USES, busy, dealt, idle, usable
from rows import rows_of
from surfaces import beyond_own_boxes, carried

import gtpipe

pytestmark = pytest.mark.parametrize("kind", RENDERERS)

FIXED = [name for name in GEOMETRIC if not name.startswith("random") and name != "crop_objects"]


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 12))


def test_idle_steps_change_nothing(tmp_path, kind):
    source = gtpipe.open(RENDERERS[kind](tmp_path / "run", sequences=1, steps=2, scene=scene))
    # Two of the formats have no class names to rename.
    names = usable([name for name in USES if name not in ("remap_labels", "one_hot")], source.columns)
    result = gtpipe.open(processed(source, tmp_path, idle(dealt(seeded(kind), names, 3)[0])))
    for before, after in zip(source, result, strict=True):
        for name, column in source.schema.items():
            if column.is_tensor and before[name] is not None:
                np.testing.assert_array_equal(after[name].numpy(), before[name].numpy(), err_msg=name)
            else:  # a quarter turn and back may round a quaternion's last bit
                assert rounded(after[name]) == rounded(before[name]), name
            assert result.schema[name] == column


def test_a_row_is_the_same_in_a_part_and_in_a_merge_and_with_fewer_columns(tmp_path, kind):
    whole = RENDERERS[kind](tmp_path / "run", scene=scene)
    part = RENDERERS[kind](fresh(tmp_path).with_name("run"), scene=scene, sequences=2)
    expected = rows_of(whole)
    assert rows_of(part) == expected[:2]
    merged = rows_of([whole, solo(tmp_path / "unity", ["boxes", "instance"], sequences=1)])
    assert [{name: row[name] for name in expected[0]} for row in merged[:3]] == expected
    for name in expected[0]:
        assert [row[name] for row in rows_of(gtpipe.open(whole, columns=[name]))] == [row[name] for row in expected]


def test_boxes_and_flow_move_with_the_pixels(tmp_path, kind):
    source, rng = RENDERERS[kind](tmp_path / "run", sequences=1, steps=2, scene=scene), seeded(kind)
    for chain in dealt(rng, FIXED, 2):
        steps = busy(rng, chain)
        first, second = rows = gtpipe.open(processed(source, tmp_path, steps))
        if "boxes3d" in rows.columns:
            assert beyond_own_boxes(rows).max() < 0.15, steps  # a pixel is up to 0.08 m wide
        if "flow" in rows.columns:
            # Resampling moves each edge by up to a pixel. Without its flow, a mask meets 3/4 of the next.
            assert min(carried(first, second).mean(), carried(second, first, "backward_flow").mean()) > 0.85, steps


LOST = {
    "replicator": ["instance_segmentation_1_0000.png", "bounding_box_2d_tight_1_0000.npy"],
    "blenderproc": [],
    "bop": ["000001/mask_visib/000000_000001.png", "000001/scene_gt_info.json"],
    "kubric": ["1/segmentation_00000.png"],
}


def test_a_missing_mask_is_null_and_no_background(tmp_path, kind):
    source = RENDERERS[kind](tmp_path / "run", scene=scene)
    for name in LOST[kind]:
        (source / name).unlink()
    if kind == "blenderproc":
        with pytest.importorskip("h5py").File(source / "1/0.hdf5", "a") as file:
            del file["instance_segmaps"]
    with pytest.warns(
        gtpipe.GtpipeWarning, match="files are missing, so these values are null: .*instance.* sequence 1"
    ):
        assert [row["instance"] is None for row in gtpipe.open(source)] == [False, True, False]
    export = gtpipe.convert(source, tmp_path / "out", to="yolo-seg", split="train=1").destination
    [skipped] = json.loads((export / "export.json").read_text())["skipped"]
    assert "sequence 1" in skipped["what"]


def test_a_scene_and_its_copy_share_a_split(tmp_path, kind):
    source = RENDERERS[kind](tmp_path / "run", sequences=5, scene=scene)
    copy = shutil.copytree(source, tmp_path / "again")
    sources = [gtpipe.open(each, columns=["instance"]) for each in (source, copy)]
    result = gtpipe.convert(sources, tmp_path / "out", split="train=0.6,val=0.4").destination
    splits = gtpipe.open(result).table()["split"].to_pylist()
    assert splits[:5] == splits[5:] and sorted(splits[:5]) == ["train"] * 3 + ["val"] * 2
