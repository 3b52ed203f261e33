"""`--to nerfstudio`: posed images with a `transforms.json`, for radiance fields and Gaussian splatting."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.cameras import WORLD_AXES, camera_to_world, distortion_error
from gtpipe.perception.exporters.common.dense_labels import Depths
from gtpipe.perception.exporters.common.exporter import Export, File, Unusable
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, lines
from gtpipe.perception.labels.axes import OPENGL, Axes
from gtpipe.perception.labels.camera import OPENCV_FISHEYE, Camera
from gtpipe.perception.model.provenance import (
    COMPOSITE_STEPS,
    applied_steps,
    mirrors_some_captures,
    step_that_mixed_scenes,
)
from gtpipe.perception.views.splits import TRAIN

_PINHOLE, _FISHEYE = "OPENCV", "OPENCV_FISHEYE"
_COEFFICIENTS = {_PINHOLE: ("k1", "k2", "p1", "p2", "k3"), _FISHEYE: ("k1", "k2", "k3", "k4")}
"""For each camera model, nerfstudio's names for the camera record's coefficients."""
_PATHS = "file_path", "depth_file_path"


class _View(NamedTuple):
    """What `conclude` needs of a capture."""

    folder: str
    split: str
    model: str
    entry: Mapping[str, Any]
    """Its item of "frames", with paths from `folder`."""


class Nerfstudio(TrainerFormat):
    """A scene is a sequence, with all its cameras and steps."""

    takes = "pick", "jpeg", "depth_scale"

    def prepare(self, export: Export) -> None:
        if step := step_that_mixed_scenes(export.provenance):
            remedy = "Leave it out." if step in COMPOSITE_STEPS else "Give the random step same_for = 'sequence'."
            raise ArgumentError(
                f"{self.flag} needs views of one scene, and after '{step}' each capture shows its own. {remedy}"
            )
        # A flip that a sequence shares still gives the sequences of a run two worlds.
        unshared = ({**step, "same_for": None} for step in applied_steps(export.provenance))
        self._joins_sequences = not any(map(mirrors_some_captures, unshared))
        if not (camera := self.chooser.camera_of(self.choose_image())):
            raise self.chooser.lack("the camera")
        self._posed, self._depths = camera, Depths(self.chooser)
        self._scale = self.options.depth_scale or 1.0
        self.facts["world"] = WORLD_AXES
        if self._depths.columns:
            self.facts["depth_scale"] = self._scale
        if self._depths.columns and self._scale != 1:
            self.notes.append(f"To train on the depth, set depth_unit_scale_factor to {self._scale / 1000:g}.")

    def write(self, frame: Frame) -> _View:
        camera = Camera.of(frame[self._posed], Axes.of(self._posed))
        if not camera.has_rays or camera.is_orthographic:
            raise Unusable(f"its camera is {camera['projection'].item() or 'unknown'}, and the format needs intrinsics")
        if (pose := camera_to_world(camera, OPENGL)) is None:
            raise Unusable("its camera has no pose")
        model = _FISHEYE if camera["projection"] == OPENCV_FISHEYE else _PINHOLE
        if camera.distortion[len(_COEFFICIENTS[model]) :].any():
            raise distortion_error(frame, "nerfstudio lacks its terms k4 to k6")
        folder = self.names.of_sequence(frame.key["run"], frame.key["sequence"])
        entry: dict[str, Any] = {"file_path": f"images/{self.add_image(frame, f'{folder}/images/{frame.stem}')}"}
        depth = f"depth/{frame.stem}.png"
        self._depths.add_png(frame, f"{folder}/{depth}", self._scale)
        if f"{folder}/{depth}" in frame.files:
            entry["depth_file_path"] = depth
        # nerfstudio too has a pixel's centre at +0.5.
        entry |= {"w": frame.size[1], "h": frame.size[0], "fl_x": camera["fx"], "fl_y": camera["fy"]}
        entry |= {"cx": camera["cx"], "cy": camera["cy"]}
        entry |= zip(_COEFFICIENTS[model], camera.distortion.tolist(), strict=False)
        return _View(folder, frame.split, model, entry | {"transform_matrix": pose.tolist()})

    def conclude(self, captured: Captured) -> Iterable[File]:
        scenes: dict[str, list[str]] = defaultdict(list)
        for run, captures in itertools.groupby(captured(), lambda each: each.key["run"]):
            views = [_View(*each.details) for each in captures]
            sequences = [list(own) for _, own in itertools.groupby(views, lambda each: each.folder)]
            for own in sequences:
                yield f"{own[0].folder}/transforms.json", _transforms(own)
                for split in dict.fromkeys(each.split for each in own):
                    scenes[split].append(own[0].folder)
            # A camera randomizer often takes each view of one scene in a sequence of its own.
            if self._joins_sequences and len(sequences) > 1 and len({each.model for each in views}) == 1:
                yield f"{self.names.of_run(run)}.json", _transforms(list(map(_from_the_top, views)))
        for split, folders in scenes.items():
            yield f"{split}.txt", [lines(folders)]
        if self._joins_sequences and len(set().union(*scenes.values())) > 1:
            self.notes.append(
                "Each sequence is a scene, in a folder of its own. If all of a run's sequences show one scene, "
                "give nerfstudio the run's .json file instead."
            )


def _from_the_top(view: _View) -> _View:
    """The view with paths from the export's own folder."""
    paths = {name: f"{view.folder}/{view.entry[name]}" for name in _PATHS if name in view.entry}
    return view._replace(entry={**view.entry, **paths})


def _transforms(views: list[_View]) -> Iterator[bytes]:
    """The content of a scene's file."""
    if len({each.model for each in views}) > 1:
        raise DataError(
            f"{views[0].folder} has both fisheye and other cameras, and a scene of nerfstudio has one camera model. "
            "Choose one sensor with `where=`, or give all one lens with a 'to_camera' step."
        )
    frames = [dict(each.entry) for each in views]
    if not all("depth_file_path" in each for each in frames):  # nerfstudio takes it for all frames or for none
        frames = [{name: value for name, value in each.items() if name != "depth_file_path"} for each in frames]
    content = {"camera_model": views[0].model, **_split_lists(views), "frames": frames}
    yield json.dumps(content, indent=1).encode()


def _split_lists(views: list[_View]) -> dict[str, list[str]]:
    """Which files to train and evaluate on, if the views are in several splits. nerfstudio then needs all three."""
    files = defaultdict(list)
    for each in views:
        files[each.split.casefold()].append(each.entry["file_path"])
    if len(files) < 2:
        return {}
    # Splits with other names take the places that are left, the largest first.
    training, *held_out = sorted(files, key=lambda name: (name != TRAIN, name in ("val", "test"), -len(files[name])))
    val = "val" if "val" in held_out else held_out[0]
    test = "test" if "test" in held_out else val
    return {"train_filenames": files[training], "val_filenames": files[val], "test_filenames": files[test]}
