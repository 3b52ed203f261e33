"""Law 5: a scene is in one split, whatever its folder is called and however often it was rendered, copied or merged.

The instance ids say which scene a frame shows, so the tests do not rely on gtpipe's own record of that.
"""

import shutil
from collections import defaultdict

import pytest
from law_backend import on_references  # noqa: F401
from law_exports import formats_for, read_export
from law_sources import SOURCES, fresh, legacy, processed, scene_of, seeded, solo
from law_steps import GEOMETRIC, busy

import gtpipe

pytestmark = pytest.mark.filterwarnings("ignore::gtpipe.GtpipeWarning")

SCENES = 10
SHARES = "train=0.6,val=0.2,test=0.2"
LABELERS = "boxes", "instance", "info"


def scenes_in(source):
    """For each row, its run and sequence, its scene and its split."""
    for row in gtpipe.open(source):
        yield (row["run"], row["sequence"]), scene_of(row["boxes2d"][0]["instance_id"]), row.get("split")


def one_split_each(pairs):
    splits = defaultdict(set)
    for scene, split in pairs:
        splits[scene].add(split)
    assert not {scene: each for scene, each in splits.items() if len(each) > 1}, "these scenes leak"
    return {scene: each.pop() for scene, each in splits.items()}


def splits_in(dataset):
    return one_split_each((scene, split) for _, scene, split in scenes_in(dataset))


def split(source, folder, shares=SHARES, **options):
    return gtpipe.convert(source, fresh(folder), split=shares, **options).destination


def named(rng, folder):
    return fresh(folder).with_name(f"city_{rng.randrange(1000)}")


def renamed(rng, source, folder):
    return shutil.copytree(source, named(rng, folder))


def augmented(rng, source, folder):
    return processed(source, folder, busy(rng, rng.sample([name for name in GEOMETRIC if "crop" not in name], 2)))


def through_solo(rng, source, folder):
    to = "solo" if "camera" in gtpipe.open(source).columns else "coco"
    return gtpipe.convert(source, named(rng, folder), to=to).destination


def through_npz(rng, source, folder):
    return gtpipe.convert(source, named(rng, folder), to="npz").destination


def some_columns(rng, source, folder):
    columns = {"rgb", "boxes2d", "instance", "instances", "camera"}.intersection(gtpipe.open(source).columns)
    return gtpipe.write(named(rng, folder), gtpipe.open(source, columns=columns)).destination


def later_rows(rng, source, folder):
    return gtpipe.write(named(rng, folder), gtpipe.open(source)[rng.randrange(1, 3) :]).destination


COPYING = renamed, augmented, through_solo, through_npz, some_columns, later_rows


def copied(rng, source, folder, ways):
    for way in ways:
        source = way(rng, source, folder)
    return source


@pytest.mark.parametrize("kind", SOURCES)
def test_renders_and_copies_of_a_scene_share_its_split(tmp_path, kind):
    rng = seeded(kind)
    source, again = (SOURCES[kind](tmp_path / name, LABELERS, sequences=SCENES) for name in ("solo", "solo_1"))
    ways = rng.sample(COPYING, len(COPYING))
    copies = [copied(rng, source, tmp_path, ways[start::3]) for start in range(3)]
    merged = splits_in(split([source, again, *copies], tmp_path))
    assert merged == splits_in(split(source, tmp_path))
    assert sorted(merged.values()) == ["test"] * 2 + ["train"] * 6 + ["val"] * 2


def test_no_export_has_a_scene_in_two_splits(tmp_path):
    runs = [solo(tmp_path / name, sequences=5) for name in ("solo", "solo_1")]
    scenes = {key: scene for key, scene, _ in scenes_in(runs)}
    expected = None
    for format in formats_for(gtpipe.open(runs).columns):
        frames = read_export(format, split(runs, tmp_path, to=format))
        assert len(frames) == 10
        found = one_split_each(
            (scene_of(frame.instance_ids[0]) if frame.instance_ids else scenes[frame.key], frame.split)
            for frame in frames
        )
        assert found == (expected := expected or found) and len(set(found.values())) == 3, format


@pytest.mark.parametrize("kind", SOURCES)
def test_a_new_name_moves_no_scene(tmp_path, kind):
    source = SOURCES[kind](tmp_path / "solo", LABELERS, sequences=SCENES)
    assert splits_in(split(source, tmp_path)) == splits_in(split(source.rename(tmp_path / "city"), tmp_path))


def test_a_lost_chunk_moves_no_scene(tmp_path):
    source = legacy(tmp_path / "run", ["boxes"], sequences=20, chunk_size=3, iteration_metric=True)
    before = splits_in(split(source, tmp_path))
    (source / "Dataset" / "captures_000.json").unlink()
    assert splits_in(split(source, tmp_path)) == {scene: before[scene] for scene in range(3, 20)}


@pytest.mark.parametrize("way", COPYING)
def test_stored_splits_stay_through_copies_and_merges(tmp_path, way):
    rng = seeded(way.__name__)
    dataset = split(solo(tmp_path / "solo", LABELERS, sequences=SCENES), tmp_path, split_seed=7)
    before, copy = splits_in(dataset), way(rng, dataset, tmp_path)
    # The new run renders half of the stored scenes again, and as many new ones.
    new = solo(tmp_path / "new", LABELERS, first_sequence=SCENES // 2, sequences=SCENES)
    parts = sorted(each for each in copy.iterdir() if each.is_dir()) if way in (through_solo, through_npz) else [copy]
    for shares in (None, SHARES):
        after = splits_in(split([*parts, new], tmp_path, shares))
        kept = [scene for scene in before if scene in after]
        assert len(kept) >= SCENES - 2 and [after[scene] for scene in kept] == [before[scene] for scene in kept]
        assert {after[scene] for scene in after if scene not in before} != {"train"}


def test_only_resplit_moves_a_stored_scene(tmp_path):
    run = solo(tmp_path / "solo", LABELERS, sequences=SCENES)
    dataset = split(run, tmp_path, split_seed=7)
    moved = splits_in(split(dataset, tmp_path, split_seed=8, resplit=True))
    assert moved == splits_in(split(run, tmp_path, split_seed=8)) != splits_in(dataset)


def test_one_sequence_is_cut_into_the_same_blocks_in_every_render(tmp_path):
    runs = [solo(tmp_path / name, LABELERS, sequences=1, steps=SCENES) for name in ("solo", "solo_1")]
    splits = splits_in(split(runs, tmp_path, split_by="time"))
    assert [splits[step] for step in range(SCENES)] == ["train"] * 6 + ["val"] * 2 + ["test"] * 2
