"""`views`, `clip` and `same_for`: which captures make a sample, and what they share."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scenes import capture, written
from stepping import rotation, run, step

import gtpipe
from gtpipe.errors import DataError, GtpipeWarning, UsageError

LABELS = {1: "crate"}
PAIR = ["left", "right"]
CROP, FLIP = step("random_crop", width=24, height=16), step("random_flip")
HAS_OBJECT = step("filter_frames", min_objects=1)
# The rig looks down and to the side, and its cameras are 0.2 m apart, 2 m from a wall: 30 * 0.2 / 2 = 3 px.
TURN = [0.1, 0.5, -0.2, 0.8]
SHIFT = 3
WALL = np.random.default_rng(0).integers(30, 200, (24, 32 + SHIFT, 3), np.uint8)


def seen(sensor, sequence, at, place=None, has_object=True, **more):
    """A capture of the wall. `place` is where the camera stands in the rig."""
    mask, start = np.zeros((24, 32), np.int32), SHIFT * (sensor == "right")
    mask[8:16, 7 - start : 10 - start] = has_object
    own = capture(mask, {1: 1} if has_object else {}, LABELS, sensor=sensor, sequence=sequence, step=at, **more)
    place = [0.2 * (sensor == "right"), 0, 0] if place is None else place
    own["camera"] |= {"position": ([4, 5, 6] + rotation(TURN) @ place).tolist(), "rotation": TURN}
    return own | {"rgb": WALL[:, start : start + 32], "depth": np.full((24, 32), 2, np.float32)}


def stored(path, captures):
    return written(path, sorted(captures, key=lambda each: (each["sequence"], each["step"], each["sensor"])), LABELS)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """4 sequences of 6 steps, from two cameras."""
    keys = itertools.product(PAIR, range(4), range(6))
    return stored(tmp_path_factory.mktemp("rig") / "rig", itertools.starmap(seen, keys))


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Steps 0 to 11. 3 is missing, 7 shows nothing, and 10 on is val. A second sequence goes on at 12 and 13."""
    keys = [*((0, at) for at in range(12) if at != 3), (1, 12), (1, 13)]
    captures = [seen("left", *key, has_object=key[1] != 7, split="val" if key[1] > 9 else "train") for key in keys]
    return stored(tmp_path_factory.mktemp("broken") / "broken", captures)


def column(loader, name):
    return [each for batch in loader for each in batch[name]]


def pixels(loader, name="rgb"):
    return np.concatenate([batch[name].numpy() for batch in loader])


def drawn(loader):
    """Each sample's sequence and steps, and the principal points, which show how it was cropped."""
    return [
        (batch["sequence"][n][0], *batch["step"][n], *batch.cameras()["K"][n, :, :2, 2].ravel().tolist())
        for batch in loader
        for n in range(batch.size)
    ]


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"clip": 3}, (3,)),
        ({"views": PAIR}, (2,)),
        ({"views": "LEFT", "clip": 1}, (1, 1)),
        ({"views": PAIR, "clip": 3}, (3, 2)),
    ],
)
def test_each_column_has_the_axes_that_were_asked_for(rig, backend, options, axes):
    batch = next(gtpipe.batches(rig, batch_size=5, shuffle=True, backend=backend, **options))
    rows = {(each["sequence"], each["step"], each["sensor"]): each for each in gtpipe.open(rig)}
    assert batch.size == len(batch["boxes2d"]) == 5 and batch.present("depth").shape == (5, *axes)
    assert batch["rgb"].shape == (5, *axes, 24, 32, 3) and batch.cameras()["K"].shape == (5, *axes, 3, 3)
    for place in np.ndindex(5, *axes):
        row, boxes = (
            rows[tuple(np.array(batch[key])[place] for key in ("sequence", "step", "sensor"))],
            batch["boxes2d"],
        )
        for index in place:
            boxes = boxes[index]
        assert boxes == row["boxes2d"] and np.array_equal(batch["rgb"][place].numpy(), row["rgb"].numpy())
    assert list(batch["boxes2d"][::-2]) == [batch["boxes2d"][n] for n in (-1, 2, 0)]


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        ([], {"clip": 2}, [[0, 1], [1, 2], [4, 5], [5, 6], [6, 7], [7, 8], [8, 9], [10, 11], [12, 13]]),
        ([], {"clip": 2, "split": "val"}, [[10, 11], [12, 13]]),
        ([], {"clip": 3, "stride": 2}, [[4, 6, 8], [5, 7, 9]]),
        ([HAS_OBJECT], {"clip": 3}, [[0, 1, 2], [4, 5, 6]]),
        ([HAS_OBJECT], {"clip": 2, "stride": 2}, [[0, 2], [4, 6]]),
        ([FLIP, HAS_OBJECT], {"clip": 2, "stride": 2}, [[0, 2], [4, 6]]),
    ],
)
def test_a_clip_crosses_no_sequence_gap_or_split(broken, steps, options, expected):
    loader = gtpipe.batches(broken, steps, 2, **{"split": "all", "columns": "camera"} | options)
    assert column(loader, "step") == expected and len(loader) == (len(expected) + 1) // 2


def test_clips_of_selections_and_merges(rig, tmp_path):
    left = gtpipe.open(rig).where("sensor = 'left' AND sequence = 0")
    assert column(gtpipe.batches(left[[5, 4, 2, 1, 1]], clip=2), "step") == [[4, 5], [1, 2], [1, 2]]
    assert column(gtpipe.batches(left[::2], clip=2, stride=2), "step") == [[0, 2], [2, 4]]
    with pytest.raises(UsageError, match="2 steps apart"):
        gtpipe.batches(left[::2], clip=2)
    sequel = stored(tmp_path / "sequel", [seen("left", 0, 6), seen("left", 0, 7), seen("right", 0, 7)])
    assert column(gtpipe.batches([left, sequel], clip=2), "step")[-2:] == [[4, 5], [6, 7]]
    with pytest.warns(GtpipeWarning, match=r"left out.*: 1. The first is 'rig'"):
        assert column(gtpipe.batches([left, sequel], views=PAIR), "step") == [[7, 7]]
    halves = gtpipe.batches([left[:3], left[3:]], clip=2, shares=[0.5, 0.5])
    assert sorted(column(halves, "step")) == [[0, 1], [1, 2], [3, 4], [4, 5]]


def test_a_sample_draws_once_as_its_first_capture_would(rig):
    options = {"columns": "camera", "epoch": 3}
    singles = {(each["sequence"], each["step"], each["sensor"]): each["camera"] for each in run(rig, CROP, **options)}
    # A geometric step shares its draws even if it says otherwise.
    for steps in ([CROP], [CROP | {"same_for": "capture"}]):
        batch = next(gtpipe.batches(rig, steps, 99, views=PAIR, clip=3, **options))
        centres = batch.cameras()["K"][..., :2, 2]
        firsts = [singles[batch["sequence"][n][0][0], batch["step"][n][0][0], "left"] for n in range(16)]
        assert (centres == np.array([[each["cx"], each["cy"]] for each in firsts])[:, None, None]).all()
        assert len(np.unique(centres[:, 0, 0], axis=0)) > 8


@pytest.mark.parametrize(
    ("same_for", "in_samples", "in_process"),
    [(None, (16, 1), 48), ("capture", (96, 6), 48), ("frame", (48, 3), 24), ("sequence", (4, 1), 4)],
)
@pytest.mark.parametrize("use", ["built in", "one of", "own"])
def test_same_for_says_who_shares_a_draw(rig, tmp_path, use, same_for, in_samples, in_process):
    def brighter(ops, image):
        return ops.mul(image, ops.random_uniform([], 0.5, 1.2, None))

    def looks(images, sensors):
        """A number for each image, which is equal where the part of the wall that both cameras see is."""
        parts = [
            each[:, SHIFT:] if name == "left" else each[:, :-SHIFT] for each, name in zip(images, sensors, strict=True)
        ]
        return np.unique(parts, axis=0, return_inverse=True)[1]

    jitter = step("color_jitter", brightness=0.2, saturation=0.5)
    uses = {"built in": jitter, "one of": step("one_of", steps=[jitter, jitter]), "own": step(brighter, input="rgb")}
    steps = [uses[use] | ({"same_for": same_for} if same_for else {})]
    images = pixels(gtpipe.batches(rig, steps, 7, columns="rgb", views=PAIR, clip=3))
    found = looks(images.reshape(96, 24, 32, 3), PAIR * 48).reshape(16, 3, 2)
    assert len(np.unique(found)) == in_samples[0] and {len(np.unique(each)) for each in found} == {in_samples[1]}
    assert (found[..., 0] == found[..., 1]).all() == (same_for != "capture")
    if use == "built in":
        rows = gtpipe.open(gtpipe.process(rig, tmp_path / "out", steps, backend="cpu").destination)
        assert looks([each["rgb"].numpy() for each in rows], PAIR * 24).max() + 1 == in_process


def test_noise_has_one_strength_and_other_pixels_in_each_capture(rig):
    loader = gtpipe.batches(rig, [step("noise", std=[1, 9])], 8, columns="rgb", views=["left"], clip=2)
    noise = pixels(loader)[:, :, 0].reshape(20, 2, -1) - WALL[:, :32].ravel().astype(float)
    strengths = noise.std(axis=2)
    assert np.allclose(strengths[:, 0], strengths[:, 1], rtol=0.1) and np.ptp(strengths) > 3
    assert max(abs(np.corrcoef(each)[0, 1]) for each in noise) < 0.1


def assert_true_pairs(batch):
    """The first view is the left one: by its pixels, its disparity and its pose."""
    images, poses = batch["rgb"].numpy(), batch.cameras()
    assert np.array_equal(images[:, 0, :, SHIFT:], images[:, 1, :, :-SHIFT])
    assert np.allclose(batch["disparity"].numpy(), SHIFT, atol=1e-3)
    right_in_left = poses["world_to_camera"][:, 0] @ poses["camera_to_world"][:, 1]
    assert np.allclose(right_in_left, [[1, 0, 0, 0.2], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], atol=1e-5)
    for left, right in batch["boxes2d"]:
        assert left[0]["x"] - right[0]["x"] == SHIFT


@pytest.mark.parametrize(
    ("steps", "orders"),
    [
        ([FLIP], 2),
        ([step("flip")], 1),
        ([FLIP, step("filter_frames", min_objects=1), FLIP], 2),
        ([step("random_flip", direction="vertical")], 1),
        ([step("one_of", steps=[step("rotate90", turns=2), step("flip", direction="vertical")])], 2),
        ([step("one_of", steps=[step("affine", angle=180, height=22), step("center_crop", width=32, height=22)])], 2),
    ],
)
def test_a_flipped_pair_is_a_true_pair(rig, backend, steps, orders):
    (batch,) = gtpipe.batches(rig, [*steps, step("disparity")], 24, views=PAIR, backend=backend, epoch=0)
    assert_true_pairs(batch)
    assert len(set(map(tuple, batch["sensor"]))) == orders


def test_pairs_that_were_flipped_by_process_are_put_in_order(rig, tmp_path):
    steps = [FLIP | {"same_for": "frame"}, step("disparity", baseline="poses")]
    flipped = gtpipe.process(rig, tmp_path / "flipped", steps, backend="cpu").destination
    (batch,) = gtpipe.batches(flipped, views=PAIR)
    assert_true_pairs(batch)
    assert len(set(map(tuple, batch["sensor"]))) == 2
    assert_true_pairs(
        next(gtpipe.batches(flipped, [step("drop", input="disparity"), FLIP, step("disparity")], views=PAIR))
    )
    with pytest.raises(UsageError, match=r"'random_flip', which drew anew for each frame.*same_for = 'sequence'"):
        gtpipe.batches(flipped, clip=2)
    blind = gtpipe.process(rig, tmp_path / "blind", {"keep": "rgb", "step": steps[:1]}, backend="cpu").destination
    with pytest.raises(DataError, match="nothing tells which view"):
        next(gtpipe.batches(blind, views=PAIR))


@pytest.mark.parametrize(
    ("places", "direction", "expected"),
    [
        ({"a": [0, 0, 0], "b": [-1, 0, 0], "c": [1, 0, 0], "d": [0, 5, 0]}, "horizontal", "acbd"),
        ({"a": [0, 1, 0], "b": [0, 0, 0]}, "horizontal", "ab"),
        ({"a": [0, 1, 0], "b": [0, 0, 0]}, "vertical", "ba"),
        ({"a": [0, 0, 0], "b": [0, 0, 0]}, "horizontal", "ab"),
        ({"a": [np.nan] * 3, "b": [np.nan] * 3}, "horizontal", "ba"),
    ],
)
def test_the_poses_tell_which_views_swap(tmp_path, places, direction, expected):
    data = stored(tmp_path / "rig", [seen(name, 0, 0, place) for name, place in places.items()])
    batch = next(gtpipe.batches(data, [step("flip", direction=direction)], views=list(places), columns="camera"))
    assert "".join(batch["sensor"][0]) == expected


def test_a_sample_has_one_mosaic_and_no_disparity_of_pasted_objects(rig):
    steps = [FLIP, step("mosaic", width=32, height=24, same_for="capture"), FLIP]
    (batch,) = gtpipe.batches(rig, {"keep": "boxes2d", "step": steps}, views=["left"], clip=2, epoch=0)
    boxes = [[frame[0] for frame in clip] for clip in batch["boxes2d"]]
    assert all(first == second for first, second in boxes) and len(set(map(repr, boxes))) > 10
    (pairs,) = gtpipe.batches(rig, {"keep": "boxes2d", "step": steps}, views=PAIR)
    assert len(set(map(tuple, pairs["sensor"]))) == 2
    with pytest.raises(UsageError, match=r"step 1 \(copy_paste\) put into the images is not shifted"):
        gtpipe.batches(rig, {"keep": "disparity", "step": [step("copy_paste"), step("disparity")]}, views=PAIR)


def test_no_disparity_of_objects_that_process_has_pasted(rig, tmp_path):
    pipeline = {"keep": ["depth", "camera"], "step": [step("copy_paste", same_for="frame")]}
    pasted = gtpipe.process(gtpipe.open(rig)[:2], tmp_path / "pasted", pipeline, backend="cpu").destination
    with pytest.raises(UsageError, match="went through 'copy_paste'"):
        gtpipe.batches(pasted, [step("disparity")], views=PAIR)


@pytest.mark.parametrize(
    ("outer", "inner", "fits"),
    [("sequence", None, True), (None, "sequence", False), ("sequence", "frame", False), ("frame", None, False)],
)
def test_alternatives_must_share_both_the_choice_and_their_draws(rig, tmp_path, outer, inner, fits):
    steps = [step("one_of", steps=[FLIP | {"same_for": inner}, step("flip", direction="vertical")], same_for=outer)]
    out = gtpipe.process(gtpipe.open(rig)[:4], tmp_path / "out", {"keep": "camera", "step": steps}).destination
    if fits:
        assert column(gtpipe.batches(out, clip=2), "step") == [[0, 1], [0, 1]]
    else:
        with pytest.raises(UsageError, match="'random_flip' in 'one_of', which drew anew"):
            gtpipe.batches(out, clip=2)


@pytest.mark.parametrize("same_for", [None, "sequence"])
def test_a_stored_function_that_moves_pixels_must_have_shared_its_draws(rig, tmp_path, same_for):
    def stripe(rgb, rng):
        return np.roll(np.pad(np.ones_like(rgb[:, :1]), [(0, 0), (0, rgb.shape[1] - 1), (0, 0)]), rng.integers(99), 1)

    steps = [{"use": stripe, "numpy": True, "input": "rgb", "same_for": same_for}]
    out = gtpipe.process(gtpipe.open(rig)[:4], tmp_path / "out", {"keep": "rgb", "step": steps}).destination
    if same_for:
        clips = next(gtpipe.batches(out, clip=2))["rgb"].numpy()
        np.testing.assert_array_equal(clips[:, 0], clips[:, 1])
    else:
        with pytest.raises(UsageError, match="drew anew for each capture"):
            gtpipe.batches(out, clip=2)


@pytest.fixture(scope="module")
def moving(tmp_path_factory):
    """A camera that goes 0.1 m to the right at each step, with the flow that a renderer would give."""
    flow = np.full((24, 32, 2), [-1.5, 0], np.float32)
    captures = [seen("left", 0, at, [0.1 * at, 0, 0], flow=flow) for at in range(5)]
    return stored(tmp_path_factory.mktemp("moving") / "moving", captures)


def test_a_renderers_flow_is_refused_for_another_stride(moving):
    for steps in ([], [FLIP]):
        with pytest.raises(UsageError, match=r"'flow' spans 1 step.*are 2 apart.*stride=1"):
            gtpipe.batches(moving, steps, clip=2, stride=2)
        assert len(gtpipe.batches(moving, steps, 1, clip=2, stride=2, columns="rgb", missing="skip")) == 3
    assert (pixels(gtpipe.batches(moving, clip=2), "flow")[..., 0] == -1.5).all()


def test_a_processed_flow_needs_the_stride_that_it_was_made_with(moving, tmp_path):
    out = gtpipe.process(moving, tmp_path / "out", [step("optical_flow", static="all", stride=2)]).destination
    assert np.allclose(pixels(gtpipe.batches(out, clip=2, stride=2), "flow")[:, 0, 12, 16], [-3, 0], atol=0.01)
    for name in ("flow", "scene_flow", "flow_occluded"):
        with pytest.raises(UsageError, match=f"'{name}' spans 2 step"):
            gtpipe.batches(out, clip=2, columns=name)
    with pytest.raises(UsageError, match="'flow' cannot be merged: its stride"):
        gtpipe.open([out, moving])


def test_a_flow_does_not_lead_from_crop_to_crop(moving, tmp_path):
    pipeline = {"keep": ["flow", "depth", "camera"], "step": [step("crop_objects", width=8, height=8)]}
    crops = gtpipe.process(moving, tmp_path / "crops", pipeline).destination
    with pytest.raises(UsageError, match="'crop_objects' has cut each at another place"):
        gtpipe.batches(crops, clip=2)
    assert len(gtpipe.batches(crops, [step("optical_flow", static="all")], 1, clip=2)) == 4


def test_flow_leads_to_the_next_frame_of_a_clip(moving):
    pipeline = {"keep": ["flow", "camera"], "step": [step("optical_flow", static="all"), FLIP]}
    batches = [next(gtpipe.batches(moving, pipeline, clip=2, stride=2, epoch=epoch)) for epoch in range(3)]
    flows = np.concatenate([each["flow"].numpy()[:, 0, 12, 16] for each in batches])
    poses = [each.cameras() for each in batches]
    moves = np.concatenate([each["world_to_camera"][:, 0] @ each["camera_to_world"][:, 1] for each in poses])[:, 0, 3]
    assert set(moves.round(3).tolist()) == set(np.float32([-0.2, 0.2]).tolist())
    assert np.allclose(flows, np.outer(moves, [-15, 0]), atol=0.01)


def test_disparity_is_to_the_nearest_rectified_camera(tmp_path):
    places = {"a": [0, 0, 0], "b": [0.4, 0, 0], "c": [1, 0, 0], "d": [0.1, 0.1, 0]}
    data = gtpipe.open(stored(tmp_path / "rig", [seen(name, 0, 0, place) for name, place in places.items()]))
    from_poses = step("disparity", baseline="poses")
    assert [each["disparity"].mean() for each in run(data[:3], from_poses)] == pytest.approx([6, 6, 9])
    assert np.allclose(pixels(gtpipe.batches(data, [step("disparity")], views=["a", "c"]), "disparity"), 15)
    assert np.allclose(run(data, step("disparity"))[0]["disparity"], 0.5)
    with pytest.raises(DataError, match="sensor 'd': No other camera"):
        run(data, from_poses)
    for turn in ("rotate90", "level_camera"):
        with pytest.raises(DataError, match="rows no longer match"):
            run(data[:3], step(turn), from_poses, columns="disparity")


@pytest.mark.parametrize("steps", [[CROP], [step("random_crop", width=12, height=24), HAS_OBJECT]])
@pytest.mark.parametrize("mixing", [{}, {"weights": "class"}, {"weights": np.arange(48) ** 3}])
def test_ranks_and_resuming_deal_whole_samples(rig, steps, mixing):
    def epoch(**options):
        options = {"columns": "camera", "clip": 3, "shuffle": True, "epoch": 1} | mixing | options
        loader = gtpipe.batches(rig, steps, 3, **options)
        samples = drawn(loader)
        assert len(loader) == -(-len(samples) // 3)
        return samples

    whole, ranks = epoch(), [epoch(rank=rank, world_size=2) for rank in range(2)]
    assert len(whole) == 32 if len(steps) == 1 else 6 < len(whole) < 32
    assert all(each[1:4] == (each[1], each[1] + 1, each[1] + 2) and each[4:6] * 3 == each[4:] for each in whole)
    assert len(ranks[0]) == len(ranks[1]) == len(whole) // 2 and Counter(ranks[0] + ranks[1]) <= Counter(whole)
    assert epoch(start=2) == whole[6:] and epoch(start=1, rank=1, world_size=2, workers=1) == ranks[1][3:]
    assert epoch(epoch=2) != whole


def test_weights_of_rows_decide_those_of_samples(rig):
    rows = gtpipe.open(rig).where("sensor = 'left' AND sequence = 0")
    loader = gtpipe.batches(rows, [CROP], clip=2, weights=[1, 1, 0, 1, 7, 0], columns="camera")
    samples = drawn(loader)
    assert Counter(each[1:3] for each in samples) == {(0, 1): 1, (3, 4): 4} and len(set(samples)) > 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"views": ["left", "rihgt"]}, "no sensor 'rihgt'. Did you mean 'right'"),
        ({"views": ["left", "Left"]}, "'left' twice"),
        ({"views": []}, "'views' is empty"),
        ({"views": 2}, "'views' must be a list of strings"),
        ({"clip": 0}, "'clip' must be at least 1"),
        ({"clip": 2**31 - 1, "stride": 2}, "the longest without a gap has 3"),
        ({"stride": 2}, "Give 'clip' too"),
        ({"clip": 2, "pipeline": [step("crop_objects", width=8, height=8)]}, "Make the crops with `process`"),
        ({"pipeline": [FLIP | {"same_for": "clip"}]}, "Choose from: capture, frame, sequence"),
    ],
)
def test_what_cannot_work_is_refused_at_once(rig, options, words):
    with pytest.raises(UsageError, match=words):
        gtpipe.batches(rig, **options)
