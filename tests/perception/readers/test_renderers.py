"""The readers of Replicator, BlenderProc, BOP and Kubric, on generated runs."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from renderer_runs import MOTION, RAY_LENGTHS, RENDERERS, blenderproc, bop, edit_json, kubric, replicator, view_of
from rows import boxes_by_id, extents, rows_of
from small_runs import Rectangle, crate_and_cone, save_image, truck_with_cargo, write_solo
from surfaces import beyond_own_boxes

import gtpipe
from gtpipe.errors import DataError, UsageError
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.model.distributed_map import using

CRATE, CONE = (4, 5, 20, 12), (42, 14, 10, 18)
every_renderer = pytest.mark.parametrize("kind", RENDERERS)


def one_frame(write, folder, **options):
    return write(folder / "run", sequences=1, **options)


def notes(path):
    return " ".join(gtpipe.info(path)["notes"])


def hidden_barrel(number):
    return [Rectangle(7, "barrel", (6, 7, 4, 4), depth=5.0), *crate_and_cone(number)]


@every_renderer
def test_all_give_the_same_scene(tmp_path, kind):
    run = RENDERERS[kind](tmp_path / "run", sequences=2, steps=3, scene=hidden_barrel)
    rows = gtpipe.open(run)
    assert [tuple(row[key] for key in ("sequence", "step")) for row in rows] == list(np.ndindex(2, 3))
    row, view = rows[1], view_of(hidden_barrel, 0, 1)
    ids, is_object = row["instance"].numpy(), view.ids > 0
    np.testing.assert_array_equal(row["rgb"].numpy(), view.rgb[..., :3])
    assert sorted(extents(ids).values()) == [(7, 7, 20, 12), (45, 16, 10, 18)]
    assert {each["instance_id"] for each in row["instances"]} == extents(ids).keys()
    depth = row["depth"].numpy() if "depth" in row else row["range"].numpy() / RAY_LENGTHS
    np.testing.assert_allclose(depth, np.choose(view.ids, [0, 2, 3]), atol=1e-5)
    camera = row["camera"]
    assert [camera[key] for key in ("width", "height", "fx", "fy", "cx", "cy")] == pytest.approx(
        [64, 48, 50, 50, 32, 24]
    )
    assert camera["position"] + camera["rotation"] == pytest.approx([1, 0.5, -2, 0, 0, 0, 1])
    if kind != "bop":
        np.testing.assert_allclose(row["normal"].numpy(), is_object[..., None] * [0.5, 0.5, 1], atol=0.003)
    if kind != "blenderproc":
        assert boxes_by_id(row["boxes2d"]) == extents(ids)
        assert len(row["boxes3d"]) == 3 and beyond_own_boxes([row]).max() < 1e-5
        [crate] = [box for box in row["boxes3d"] if box["instance_id"] == ids[10, 10]]
        assert crate["translation"] == pytest.approx([-0.6, 0.44, 2], abs=1e-5)
        assert crate["size"] == pytest.approx([3, 3, 0.01] if kind == "bop" else [0.8, 0.48, 0], abs=1e-5)
    if kind in ("blenderproc", "kubric"):
        np.testing.assert_allclose(row["flow"].numpy(), is_object[..., None] * MOTION, atol=1e-4)
        np.testing.assert_allclose(-row["backward_flow"].numpy(), is_object[..., None] * MOTION, atol=1e-4)
    assert not gtpipe.validate(run).findings


@every_renderer
def test_a_run_is_found_below_a_folder_stored_whole_and_sent_to_workers(tmp_path, kind):
    run = RENDERERS[kind](tmp_path / "renders/Mön day/run", sequences=2, steps=2)
    expected = rows_of(run)
    assert rows_of(gtpipe.convert(tmp_path / "renders", tmp_path / "out").destination) == expected

    def sent(value):
        return pickle.loads(pickle.dumps(value))

    with using(lambda function, items: (sent(sent(function)(sent(each))) for each in items), 2):
        source = find_sources(run).open().whole
    copy = sent(source)
    assert copy.read([3], ["instances"]).records["instances"].to_pylist() == [expected[3]["instances"]]
    before = source.fingerprint()
    max((each for each in run.rglob("*") if each.is_file()), key=lambda each: each.stat().st_size).write_bytes(b"")
    assert source.fingerprint() != before


@every_renderer
def test_targets_have_the_objects(tmp_path, kind):
    pytest.importorskip("torch")
    from gtpipe.torch import batches

    [target] = next(iter(batches(one_frame(RENDERERS[kind], tmp_path), None, 1, epoch=0))).targets(masks=True)
    assert sorted(target["masks"].sum((1, 2)).tolist()) == [180, 240]
    assert sorted(np.asarray(target["boxes"]).tolist()) == [[4, 5, 24, 17], [42, 14, 52, 32]]


@every_renderer
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_a_damaged_file_is_named_and_can_be_skipped(tmp_path, kind):
    run = RENDERERS[kind](tmp_path / "run", sequences=2)
    files = [each for each in sorted(run.rglob("*")) if each.is_file()]
    for file in (each for each in files if "_1_0" in each.name or {"1", "000001"} & set(each.relative_to(run).parts)):
        content = file.read_bytes()
        for damaged in (content[: len(content) * 2 // 3], b""):
            file.write_bytes(damaged)
            with pytest.raises(DataError) as error:
                rows_of(run)
            assert str(error.value).startswith(f"{file}: ")
        file.write_bytes(content)
    file.write_bytes(b"\0" * 100)
    result = gtpipe.convert(run, tmp_path / "out", on_error="skip")
    assert len(gtpipe.open(result.destination)) == len(result.skipped) == 1


@pytest.mark.parametrize("kind", ["replicator", "bop", "kubric"])
def test_names_in_capitals_and_json_from_windows(tmp_path, kind):
    run = one_frame(RENDERERS[kind], tmp_path)
    expected = rows_of(run)
    for file in list(run.rglob("*.json")):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    for file in list(run.rglob("*.png")):
        file.rename(file.with_suffix(".PNG"))
        file.with_name(f"._{file.name}").write_bytes(b"litter")
    assert rows_of(run) == expected


@pytest.mark.parametrize("write", [replicator, kubric])
def test_spaces_around_a_class_make_no_other_class(tmp_path, write):
    expected = rows_of(run := one_frame(write, tmp_path))
    [file] = [*run.glob("*tight_labels*"), *run.glob("0/metadata.json")]
    file.write_text(file.read_text().replace('"crate"', '" crate "'))
    assert rows_of(run)[0]["boxes2d"] == expected[0]["boxes2d"]


def test_only_the_files_of_the_wanted_columns_are_read(tmp_path):
    run = one_frame(replicator, tmp_path)
    rows = gtpipe.open(run, columns=["boxes2d"])
    for file in run.iterdir():
        if not file.name.startswith("bounding_box_2d"):
            file.write_bytes(b"")
    assert list(boxes_by_id(rows[0]["boxes2d"]).values()) == [CRATE, CONE]


@pytest.mark.parametrize("name", ["{camera}/{{annotator}}/", "{{annotator}}/{camera}_"])
def test_replicator_with_several_cameras(tmp_path, name):
    for camera in ("Left_01", "Right"):
        one_frame(replicator, tmp_path, name=name.format(camera=camera) + "{annotator}{part}_{number}")
    [expected] = rows_of(replicator(tmp_path / "flat/run", sequences=1))
    assert rows_of(tmp_path / "run") == [expected | {"sensor": camera} for camera in ("Left_01", "Right")]


def test_replicator_without_a_trigger_is_one_sequence_in_the_order_of_its_numbers(tmp_path):
    for number in (9999, 10_000):
        np.save(tmp_path / f"distance_to_image_plane_{number}.npy", np.full((2, 3), number, np.float32))
    assert [(row["sequence"], row["step"], row["depth"].numpy()[0, 0]) for row in gtpipe.open(tmp_path)] == [
        (0, 9999, 9999),
        (0, 10_000, 10_000),
    ]


def test_replicator_scales_the_near_plane_but_not_the_distances(tmp_path):
    """With a unit of 70 m and a near plane of 0.01, a depth of 35 is stored as a range of 34.3."""
    run = one_frame(replicator, tmp_path, unit=70)
    edit_json(run / "camera_params_0_0000.json", lambda camera: camera.update(cameraNearFar=[0.01, 1e6]))
    np.save(run / "distance_to_camera_0_0000.npy", np.full((48, 64), 34.3, np.float32))
    save_image(run / "normals_0_0000.png", np.full((48, 64, 4), [127, 255, 127, 255], np.uint8))
    row = gtpipe.open(run)[0]
    assert row["range"].numpy()[24, 32] == pytest.approx(35, abs=1e-3)
    assert row["normal"].numpy()[0, 0] == pytest.approx([0.5, 0.5, 0], abs=0.003)  # world +y is straight ahead
    np.save(run / "distance_to_image_plane_0_0000.npy", np.full((48, 64), 20, np.float32))
    np.testing.assert_allclose(gtpipe.open(run)[0]["range"].numpy(), 20 * RAY_LENGTHS, rtol=1e-6)


def test_replicator_leaves_out_what_is_unknown_and_says_so(tmp_path):
    run = one_frame(replicator, tmp_path)
    np.save(run / "motion_vectors_0_0000.npy", np.ones((48, 64, 4), np.float32))
    assert "flow" not in gtpipe.open(run).columns and "motion_vectors files are left out" in notes(run)
    edit_json(run / "camera_params_0_0000.json", lambda camera: camera.update(cameraModel="fisheyePolynomial"))
    row = gtpipe.open(run)[0]
    assert (row["camera"]["projection"], row["camera"]["fx"], "range" in row) == ("fisheye", None, False)
    (run / "camera_params_0_0000.json").unlink()
    assert not {"range", "normal", "boxes3d", "camera"} & set(gtpipe.open(run).columns)
    assert "distance_to_camera is left out where camera_params is missing" in notes(run)


@pytest.mark.parametrize(
    ("fields", "matrix", "expected"),
    [
        ({"cameraModel": " Pinhole"}, {}, ["perspective", 50, 32, 24]),
        ({"cameraApertureOffset": [1, 1]}, {8: 0.25, 9: 0.5}, ["perspective", 50, 24, 36]),
        ({"cameraApertureOffset": [1, 1]}, {}, ["perspective", None, None, None]),
        # A view of 200 cm across 64 pixels.
        ({}, {0: 0.01, 11: 0, 15: 1}, ["orthographic", 32, 32, 24]),
    ],
)
def test_replicator_lenses(tmp_path, fields, matrix, expected):
    def edit(camera):
        camera.update(fields, cameraProjection=[matrix.get(*each) for each in enumerate(camera["cameraProjection"])])

    edit_json((run := one_frame(replicator, tmp_path)) / "camera_params_0_0000.json", edit)
    camera = gtpipe.open(run)[0]["camera"]
    assert [camera[key] for key in ("projection", "fx", "cx", "cy")] == pytest.approx(expected)


def test_replicator_has_a_pose_only_if_something_says_which_axis_is_up(tmp_path):
    run, tilt = one_frame(replicator, tmp_path), 0.5**0.5

    def position_with(right, up):
        view, rotation = np.eye(4), np.column_stack([right, up, np.cross(right, up)])
        view[:3, :3], view[3, :3] = rotation, -np.array([100, 200, 300]) @ rotation
        edit_json(run / "camera_params_0_0000.json", lambda top: top.update(cameraViewTransform=view.ravel().tolist()))
        return gtpipe.open(run)[0]["camera"]["position"]

    assert position_with([tilt, tilt, 0], [0, 0, 1]) == pytest.approx([1, 3, 2])
    assert position_with([tilt, 0, tilt], [0, 1, 0]) == pytest.approx([1, 2, -3])
    # It is level with y up, and looks straight down with z up.
    assert position_with([1, 0, 0], [0, 1, 0]) is None and "poses are left out" in notes(run)
    assert gtpipe.open(run)[0]["boxes3d"][0]["translation"] is not None
    (run / "metadata.txt").write_text('{"name": "BasicWriter", "upAxis": "Y"}')
    camera = gtpipe.open(run)[0]["camera"]
    assert camera["position"] + camera["rotation"] == pytest.approx([1, 2, -3, 0, 0, 0, 1])
    (run / "metadata.txt").write_text('{"name": "BasicWriter", "upAxis": "X"}')
    with pytest.warns(gtpipe.GtpipeWarning, match="metadata.txt is not used: upAxis should be"):
        assert gtpipe.open(run)[0]["camera"]["position"] is None


def test_replicator_without_prim_paths_pairs_no_objects(tmp_path):
    run = one_frame(replicator, tmp_path)
    for file in run.glob("*prim_paths*"):
        file.unlink()
    row = gtpipe.open(run)[0]
    assert len({each["instance_id"] for name in ("boxes2d", "boxes3d", "instances") for each in row[name]}) == 6
    assert "without bounding_box_3d_prim_paths" in notes(run)


def test_replicator_prims_keep_their_ids_and_those_that_clash_get_their_own(tmp_path):
    run = replicator(tmp_path / "run", sequences=2)
    first, second = (boxes_by_id(row["boxes2d"]).keys() for row in gtpipe.open(run))
    assert first == second
    # Among so many, some hashes of 24 bits are equal.
    np.save(run / "bounding_box_2d_tight_0_0000.npy", np.load(run / "bounding_box_2d_tight_0_0000.npy").repeat(10_000))
    (run / "bounding_box_2d_tight_prim_paths_0_0000.json").write_text(json.dumps([f"/{at}" for at in range(20_000)]))
    assert len(boxes_by_id(gtpipe.open(run, columns=["boxes2d"])[0]["boxes2d"])) == 20_000


def test_replicator_nested_prims_joined_classes_and_loose_boxes(tmp_path):
    run = one_frame(replicator, tmp_path, scene=truck_with_cargo)
    for file in list(run.glob("*2d_tight*")):
        shutil.copy(file, file.with_name(file.name.replace("tight", "loose")))
    edit_json(
        run / "bounding_box_2d_tight_labels_0_0000.json", lambda names: names["1"].update({"class": "crate,cargo"})
    )
    boxes = np.load(run / "bounding_box_2d_tight_0_0000.npy")
    boxes["occlusionRatio"] = -1, np.nan, 0.25
    np.save(run / "bounding_box_2d_tight_0_0000.npy", boxes)
    rows = gtpipe.open(run)
    truck, crate, barrel = (each["instance_id"] for each in rows[0]["boxes2d"])
    assert rows[0]["hierarchy"] == [{"instance_id": truck, "children": [crate, barrel]}]
    assert rows[0]["boxes2d"][1]["label"] == "crate,cargo"
    assert [each["visibility_in_frame"] for each in rows[0]["occlusion"]] == [None, None, 0.75]
    [listed] = [each for each in rows.objects().to_pylist() if each["instance_id"] == truck]
    assert (listed["prim_path"], listed["loose_box"]) == ("/World/object_1", [12, 10, 38, 22])


def test_replicator_masks_without_colours(tmp_path):
    run = one_frame(replicator, tmp_path)
    expected, numbers = gtpipe.open(run)[0]["instance"].numpy(), view_of(crate_and_cone, 0, 0).ids * 300
    numbers[0, :2] = 1, 999
    save_image(run / "instance_segmentation_0_0000.png", numbers.astype(np.uint16))
    classes = {0: "BACKGROUND", 1: "UNLABELLED", 300: "crate", 600: "cone"}
    for part, content in {
        "mapping": classes | {300: "/World/object_1", 600: "/World/object_2"},
        "semantics_mapping": {number: {"class": name} for number, name in classes.items()},
    }.items():
        (run / f"instance_segmentation_{part}_0_0000.json").write_text(json.dumps(content))
    ids = gtpipe.open(run)[0]["instance"].numpy()
    assert ids[0, 0] == 0 and ids[0, 1] < -1 and (ids[1:] == expected[1:]).all()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([{"x_min": 1}]), "pickled objects"),
        (np.zeros(2, [("semanticId", "u4")]), "records with numbers in 'x_min'"),
        (np.zeros((2, 6)), "records with numbers in 'semanticId'"),
    ],
)
def test_replicator_refuses_other_arrays(tmp_path, array, cause):
    run = one_frame(replicator, tmp_path)
    np.save(run / "bounding_box_2d_tight_0_0000.npy", array)
    with pytest.raises(DataError, match=f"bounding_box_2d_tight_0_0000.npy: .*{cause}"):
        rows_of(run)


def test_blenderproc_without_h5py_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "0.hdf5").touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UsageError, match=r"0.hdf5 needs h5py.* pip install '.\[hdf5\]'"):
        gtpipe.open(tmp_path)


@pytest.mark.parametrize("way", ["external link", "soft link", "storage", "virtual", "huge"])
def test_blenderproc_reads_nothing_outside_a_file_or_the_limits(tmp_path, way):
    h5py = pytest.importorskip("h5py")
    run, other = one_frame(blenderproc, tmp_path), str(blenderproc(tmp_path / "other", sequences=1) / "0/0.hdf5")
    with h5py.File(run / "0/0.hdf5", "a") as file:
        del file["depth"]
        if way == "storage":
            file.create_dataset("depth", (48, 64), "f4", external=[(other, 0, 48 * 64 * 4)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((48, 64), "f4")
            layout[:] = h5py.VirtualSource(other, "depth", (48, 64))
            file.create_virtual_dataset("depth", layout)
        elif way == "huge":
            file.create_dataset("depth", (48, 64), "f4", maxshape=(None, None), chunks=(30_000, 30_000))
        else:
            file["elsewhere"] = h5py.ExternalLink(other, "depth")
            file["depth"] = h5py.SoftLink("/elsewhere") if way == "soft link" else h5py.ExternalLink(other, "depth")
    with pytest.raises(
        DataError, match="'depth' is past the limit" if way == "huge" else "'depth' .* are not followed"
    ):
        rows_of(run)


def test_blenderproc_stereo_and_older_keys(tmp_path):
    def edit(arrays):
        arrays |= {"colors": np.stack([arrays["colors"], arrays["colors"][::-1]]), "segmap": arrays["depth"]}
        arrays["depth"] = np.stack([np.dstack([arrays["depth"] + shift] * 3) for shift in (0, 1)])

    left, right = gtpipe.open(run := one_frame(blenderproc, tmp_path, edit=edit))
    assert (left["sensor"], right["sensor"], list(left)[4:]) == ("left", "right", ["rgb", "depth"])
    assert (left["depth"].numpy()[6, 6], right["depth"].numpy()[6, 6]) == (2, 3)
    np.testing.assert_array_equal(left["rgb"].numpy(), right["rgb"].numpy()[::-1])
    assert "the key 'segmap' is left out" in notes(run) and "a stereo frame has only one" in notes(run)


def test_blenderproc_flow_with_y_up_is_recognised_and_a_clip_ends_in_nulls(tmp_path):
    def edit(arrays):
        for key in ("forward_flow", "backward_flow"):
            arrays[key] = arrays[key] * np.float32([1, -1])

    first, second, last = gtpipe.open(run := one_frame(blenderproc, tmp_path, steps=3, edit=edit))
    assert first["flow"].numpy()[6, 6].tolist() == [3, 2] and "written with y up" in notes(run)
    assert first["backward_flow"] is None and last["flow"] is None
    (run / "0/2.hdf5").unlink()
    assert gtpipe.open(run)[1]["flow"].numpy()[10, 10].tolist() == second["flow"].numpy()[10, 10].tolist() == [3, 2]


def test_blenderproc_flow_between_appended_clips_is_unknown_and_that_of_a_still_scene_is_zero(tmp_path):
    clips = blenderproc(tmp_path / "clips", sequences=1, steps=2) / "0"
    (tmp_path / "run").mkdir()
    for step, source in enumerate([0, 1, 1, 0, 1]):
        shutil.copy(clips / f"{source}.hdf5", tmp_path / f"run/{step}.hdf5")
    rows = gtpipe.open(tmp_path / "run")
    assert [row["flow"] is None for row in rows] == [False, False, True, False, True]
    assert rows[3]["backward_flow"] is None and not rows[1]["flow"].numpy().any()


def test_blenderproc_flow_with_y_up_is_recognised_after_a_still_start(tmp_path):
    def edit(arrays):
        arrays["forward_flow"] = arrays["forward_flow"] * np.float32([1, -1])

    clip = one_frame(blenderproc, tmp_path, steps=2, edit=edit) / "0"
    (clip / "1.hdf5").rename(clip / "3.hdf5"), (clip / "0.hdf5").rename(clip / "2.hdf5")
    for step in (0, 1):
        shutil.copy(blenderproc(tmp_path / "still", sequences=1) / "0/0.hdf5", clip / f"{step}.hdf5")
    assert gtpipe.open(clip)[2]["flow"].numpy()[6, 6].tolist() == [3, 2]


@pytest.mark.parametrize("to", ["bop", "solo"])
def test_bop_masks_that_overlap_stay_whole(tmp_path, to):
    run, cone = one_frame(bop, tmp_path), np.zeros((48, 64), np.uint8)
    cone[14:32, 20:52] = 255  # 4 x 3 pixels of it are the crate's too
    save_image(run / "000000/mask_visib/000000_000001.png", cone)
    info = {"bbox_visib": [20, 14, 31, 17], "px_count_visib": 576}
    edit_json(run / "000000/scene_gt_info.json", lambda top: top["0"][1].update(info))
    export = gtpipe.convert(run, tmp_path / "out", to=to).destination
    for path in (run, export):
        row = gtpipe.open(path)[0]
        ids, children = row["instance"].numpy(), {each["instance_id"]: each["children"] for each in row["hierarchy"]}
        assert [np.isin(ids, [id_, *children[id_]]).sum() for id_ in (1, 2)] == [240, 576]
    # An overlap is no excuse for a box that is too large.
    edit_json(run / "000000/scene_gt_info.json", lambda top: top["0"][0].update(bbox_visib=[4, 5, 25, 11]))
    findings = gtpipe.validate(run).findings
    assert [each.instance_id for each in findings if (each.check, each.severity) == ("box_misses_mask", "error")] == [1]


def test_bop_unit_does_not_depend_on_the_first_image(tmp_path):
    run = bop(tmp_path / "run", sequences=2, unit=1000, scene=lambda number: crate_and_cone(0) if number else [])
    (run / "000000/mask_visib").mkdir()
    with pytest.warns(gtpipe.GtpipeWarning, match="read as metres"):
        assert gtpipe.open(run)[1]["boxes3d"][0]["translation"] == pytest.approx([-0.72, 0.52, 2])


def test_bop_splits_sensors_and_withheld_poses(tmp_path):
    bop(tmp_path / "set/train_pbr", sequences=1, suffix="_cam1")
    bop(tmp_path / "set/train_pbr", sequences=1, suffix="_cam2")
    test = bop(tmp_path / "set/test", sequences=1, scene=hidden_barrel)
    (test / "000000/scene_gt.json").unlink()
    Image.open(test / "000000/rgb/000000.png").convert("L").save(test / "000000/rgb/000000.tif")
    (test / "000000/rgb/000000.png").unlink()
    (test / "000000/rgb").rename(test / "000000/gray")
    rows = gtpipe.open(tmp_path / "set")
    assert [(row["run"], row["sensor"], row["split"], row["boxes2d"] is None) for row in rows] == [
        ("test", "camera", "test", True),
        ("train_pbr", "cam1", "train", False),
        ("train_pbr", "cam2", "train", False),
    ]
    assert rows[0]["rgb"].numpy().shape == (48, 64, 3) and len(gtpipe.open(tmp_path / "set/train_pbr/000000")) == 2


def test_bop_without_models_has_poses_but_no_sizes(tmp_path):
    shutil.rmtree((run := one_frame(bop, tmp_path)) / "models")
    box = gtpipe.open(run)[0]["boxes3d"][0]
    assert box["size"] is None and box["translation"] == pytest.approx([-0.82, 0.62, 1.9]) and "no size" in notes(run)


def test_bop_translations_in_another_unit(tmp_path):
    run = one_frame(bop, tmp_path, unit=1000)
    with pytest.warns(gtpipe.GtpipeWarning, match="not in millimetres: read as metres"):
        row = gtpipe.open(run)[0]
    assert row["boxes3d"][0]["translation"] == pytest.approx([-0.72, 0.52, 2])
    assert row["camera"]["position"] == pytest.approx([1, 0.5, -2])
    shutil.rmtree(run / "000000/depth")
    with pytest.warns(gtpipe.GtpipeWarning, match="3D boxes are left out"):
        row = gtpipe.open(run)[0]
    assert "boxes3d" not in row and row["camera"]["position"] is None


def test_unity_survives_export_to_bop_and_import(tmp_path):
    run = write_solo(tmp_path / "run", ["boxes", "boxes3d", "instance", "depth"], sequences=4, scene=hidden_barrel)
    export = gtpipe.convert(run, tmp_path / "out", to="bop", split="train=0.75,held=0.25").destination
    rows = sorted(gtpipe.open(export), key=lambda row: row["sequence"])
    assert [row["split"] for row in rows] == [
        each.parent.name for each in sorted(export.glob("*/0*"), key=lambda each: each.name)
    ]
    assert {row["split"] for row in rows} == {"train", "held"}
    for old, new in zip(gtpipe.open(run), rows, strict=True):
        for name in ("rgb", "instance", "depth"):
            np.testing.assert_array_equal(new[name].numpy(), old[name].numpy())
        assert new["boxes2d"] == old["boxes2d"]
        assert new["camera"] == old["camera"] | {key: pytest.approx(old["camera"][key]) for key in ("fx", "fy")}
        for before, after in zip(old["boxes3d"], new["boxes3d"], strict=True):
            assert after == before | {key: pytest.approx(before[key]) for key in ("translation", "size", "rotation")}


def test_kubric_masks_that_were_not_renumbered(tmp_path):
    run = one_frame(kubric, tmp_path, scene=hidden_barrel, renumbered=False)
    with pytest.warns(gtpipe.GtpipeWarning, match="masks are left out.* id 1 has 240 pixels, but .* visibility is 0"):
        assert "instance" not in gtpipe.open(run).columns

    def state_ids(metadata):
        for each, id_ in zip(metadata["instances"], (7, 1, 2), strict=True):
            each["segmentation_id"] = id_

    edit_json(run / "0/metadata.json", state_ids)
    row = gtpipe.open(run)[0]
    assert boxes_by_id(row["boxes2d"]) == extents(row["instance"].numpy()) == {1: CRATE, 2: CONE}


@pytest.mark.parametrize(
    ("write", "name", "edit", "cause"),
    [
        (kubric, "0/metadata.json", lambda top: top["instances"][0].update(bboxes_3d=[]), "describes 0 frames"),
        (kubric, "0/metadata.json", lambda top: top["camera"].update(quaternions=[[0] * 4]), "holds no rotation"),
        (bop, "000000/scene_camera.json", lambda top: top["0"].update(depth_scale=0), "0.depth_scale should be"),
        (bop, "000000/scene_camera.json", lambda top: top["0"].update(cam_K=[np.inf] * 9), "0.cam_K.* should be"),
        (bop, "000000/scene_gt_info.json", lambda top: top["0"].pop(), "1 objects here, but 2 in scene_gt.json"),
        (replicator, "bounding_box_3d_prim_paths_0_0000.json", list.pop, "1 paths for 2 boxes"),
        (replicator, "bounding_box_3d_labels_0_0000.json", dict.popitem, "lacks the semanticId 1"),
    ],
)
def test_json_that_fits_nothing_is_named(tmp_path, write, name, edit, cause):
    edit_json((run := one_frame(write, tmp_path)) / name, edit)
    with pytest.raises(DataError, match=f"{name.rpartition('/')[2]}: .*{cause}"):
        rows_of(run)


def test_a_png_with_a_wrong_checksum_is_damaged(tmp_path):
    file = one_frame(bop, tmp_path) / "000000/depth/000000.png"
    content = bytearray(file.read_bytes())
    content[-18] ^= 1
    file.write_bytes(content)
    with pytest.raises(DataError, match="the PNG is cut off or damaged"):
        rows_of(tmp_path / "run")


def test_kubric_refuses_flow_that_was_cut_to_eight_bits(tmp_path):
    run = one_frame(kubric, tmp_path)
    Image.open(run / "0/forward_flow_00000.png").save(run / "0/forward_flow_00000.png")
    with pytest.raises(DataError, match=r"forward_flow_00000.png: a pixel has 3 of uint8, but should have 3 of uint16"):
        rows_of(run)
    (run / "0/data_ranges.json").unlink()
    with pytest.warns(gtpipe.GtpipeWarning, match="flow images are left out, since data_ranges.json is missing"):
        assert "flow" not in gtpipe.open(run).columns
