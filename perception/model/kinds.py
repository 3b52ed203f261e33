"""What a column can mean. Each kind is declared here once."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gtpipe.perception.model.element_type import ElementType

HEIGHT, WIDTH, CHANNEL = "height", "width", "channel"
CHANNELS_FIRST = CHANNEL, HEIGHT, WIDTH


@dataclass(frozen=True, repr=False)
class Kind:
    """A meaning, and what a column that has it looks like as a reader delivers it.

    A kind with an `arrow_type` lives in the captures table. The others are tensors.
    """

    name: str
    arrow_type: pa.DataType | None = None
    element_type: ElementType | None = None
    channels: int | None = None
    units: str | None = None
    axes: str | None = None
    encoding: str | None = None
    is_label: bool = True
    """Whether it is ground truth that is right only for its frame, so that no step may leave it behind."""

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)


KINDS: dict[str, Kind] = {}
"""Every kind, by the name under which datasets store it."""


def _register(name: str, arrow_type: pa.DataType | None = None, **fields: Any) -> Kind:
    KINDS[name] = Kind(name, arrow_type, **fields)
    return KINDS[name]


_VECTOR = pa.list_(pa.float64())
_LABEL = {"label_id": pa.int32(), "label": pa.string()}
_UNITY_CAMERA = "unity_camera"  # left-handed: x right, y up, z forward


def _floats(*names: str) -> dict[str, pa.DataType]:
    return dict.fromkeys(names, pa.float64())


def _objects(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct({"instance_id": pa.int32(), **fields}))


TEXT_KEY = _register("text_key", pa.string(), is_label=False)
NUMBER_KEY = _register("number_key", pa.int64(), is_label=False)
JSON = _register("json", pa.string(), is_label=False)

# Users' own single values.
TEXT = _register("text", pa.string(), is_label=False)
INTEGER = _register("integer", pa.int64(), is_label=False)
NUMBER = _register("number", pa.float64(), is_label=False)
FLAG = _register("flag", pa.bool_(), is_label=False)

RGB = _register("rgb", element_type=ElementType.BYTE, channels=3, encoding="srgb", is_label=False)
ALPHA = _register("alpha", element_type=ElementType.BYTE, is_label=False)
INSTANCE = _register("instance", element_type=ElementType.INT)
APPROXIMATE = "approximate"
"""In the details of an instance mask: it may lie a pixel off the image."""
SEMANTIC = _register("semantic", element_type=ElementType.INT)
IGNORED = -1
"""What steps put where a mask is not to be trained on. No file gives it: it would be the background's colour."""
IGNORED_IDS = "ignored"
"""In the details of a semantic mask: ids other than -1 that mark pixels to ignore, and so can be no class's."""
DEPTH = _register("depth", element_type=ElementType.FLOAT, units="m")
RANGE = _register("range", element_type=ElementType.FLOAT, units="m")
NORMAL = _register(
    "normal",
    element_type=ElementType.FLOAT,
    channels=3,
    axes=_UNITY_CAMERA,
    encoding="(x+1)/2,(y+1)/2,(1-z)/2",
)
POSITION = _register("position", element_type=ElementType.FLOAT, channels=3, units="m", axes=_UNITY_CAMERA)
FLOW = _register("flow", element_type=ElementType.FLOAT, channels=2, units="px")
"""For each pixel, dx and dy to where its surface is in a neighbouring frame. y points down."""
SCENE_FLOW = _register("scene_flow", element_type=ElementType.FLOAT, channels=3, units="m", axes=_UNITY_CAMERA)
"""For each pixel, its surface's place in a neighbouring frame's camera coordinates, less that in its own."""
STRIDE = "stride"
"""In the details of a flow or of its flags: how many steps away the other frame is. A flow that does not say has 1."""

# What steps make: pixels that may be interpolated, pixels that may not, and values with no place in the frame.
IMAGE = _register("image", is_label=False)
MAP = _register("map", is_label=False)
TENSOR = _register("tensor", is_label=False)
# The bytes of a ZIP archive: the files that a capture's custom annotations name.
FILES = _register("files", is_label=False)
FRAME_IMAGES = "frame_images"
"""In the details of a `files` column: the ids of the records whose images of the frame are in it."""

BOXES2D = _register("boxes2d", _objects(**_LABEL, **_floats("x", "y", "width", "height")), units="px")
# Groups of objects that were not told apart. As a kind of their own, nothing takes them for ordinary boxes.
CROWDS = _register("crowds", BOXES2D.arrow_type, units="px")
# What a model found. They are no ground truth, and their ids are not those of the scene's objects.
DETECTIONS = _register("detections", _objects(**_LABEL, **_floats("x", "y", "width", "height", "score")), units="px")
ATTRIBUTES = _register(
    "attributes",
    _objects(**_LABEL, difficult=pa.bool_(), truncated=pa.bool_(), occluded=pa.bool_(), pose=pa.string()),
)
BOXES3D = _register(
    "boxes3d",
    _objects(**_LABEL, translation=_VECTOR, size=_VECTOR, rotation=_VECTOR),
    units="m",
    axes=_UNITY_CAMERA,
)
_POINT = pa.struct({"index": pa.int32(), **_floats("x", "y"), "state": pa.int32(), "position": _VECTOR})
KEYPOINTS = _register(
    "keypoints", _objects(**_LABEL, pose=pa.string(), points=pa.list_(_POINT)), units="px", axes=_UNITY_CAMERA
)
PROJECTED_BOXES = _register(
    "projected_boxes", _objects(**_LABEL, **_floats("x", "y", "width", "height"), u=_VECTOR, v=_VECTOR), units="px"
)
INSTANCES = _register("instances", _objects(**_LABEL, color=pa.list_(pa.uint8()), visible_pixels=pa.int64()))
OCCLUSION = _register("occlusion", _objects(**_floats("percent_visible", "percent_in_frame", "visibility_in_frame")))
HIERARCHY = _register("hierarchy", _objects(children=pa.list_(pa.int32())), is_label=False)
CAMERA = _register(
    "camera",
    pa.struct(
        {
            "width": pa.int32(),
            "height": pa.int32(),
            **_floats("fx", "fy", "cx", "cy"),
            "position": _VECTOR,
            "rotation": _VECTOR,
            "projection": pa.string(),
            "distortion": _VECTOR,
        }
    ),
    axes="unity_world",
)

KEYS = TEXT_KEY, NUMBER_KEY
SCALARS = TEXT, INTEGER, NUMBER, FLAG
IDS = INSTANCE, SEMANTIC
IMAGES = RGB, ALPHA, IMAGE
"""Pixels that may be interpolated."""
OBJECT_LISTS = BOXES2D, BOXES3D, KEYPOINTS, INSTANCES, OCCLUSION, PROJECTED_BOXES, CROWDS, ATTRIBUTES
