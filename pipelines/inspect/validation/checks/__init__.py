"""The registry of checks on a single capture.

A check is a generator function. It yields CHECKED if the capture has what it needs, and a `Problem` for each fault.
To add one, write the function and give it a line here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gtpipe.pipelines.inspect.validation.checks import files, images, keypoints, lists, masks, space
from gtpipe.pipelines.inspect.validation.findings import Results


class Check(NamedTuple):
    name: str
    run: Callable[[Any], Results]
    needs: str | None
    """What a capture must have for it, in words. None leaves it out of the coverage, or to an earlier line."""


CAPTURE_CHECKS = (
    Check("missing_file", files.missing_files, None),
    Check("wrong_size", files.sizes, "a camera and an image or mask"),
    Check("blank_image", files.blank_images, "an image"),
)
"""These are given the `Capture`."""

FRAME_CHECKS = (
    Check("duplicate_object", lists.duplicates, "a list of objects"),
    Check("shared_color", masks.shared_colors, "a mask with a list of colours"),
    Check("no_pixels", masks.unpainted_objects, "an instance mask and its list"),
    Check("unlisted_color", masks.unlisted_colors, "a mask"),
    Check("box_misses_mask", masks.boxes_fit, "2D boxes and an instance mask"),
    Check("box_outside_image", lists.boxes_in_image, "2D boxes and the image's size"),
    Check("label_mismatch", lists.labels_agree, "two lists of labelled objects"),
    Check("pixel_count", lists.pixel_counts, "pixel counts, and an instance mask or 2D boxes"),
    Check("semantic_mismatch", masks.classes_agree, "a semantic mask, and an instance mask or boxes"),
    Check("depth_outside_box", space.depth_in_boxes, "depth and 3D boxes"),
    Check("box3d_misses_object", space.boxes_in_view, "3D boxes, and an instance mask or 2D boxes"),
    Check("depth_mismatch", space.surfaces_agree, "positions, or two columns of depth"),
    Check("depth_misses_object", space.objects_have_depth, "depth, and a mask or 2D boxes"),
    Check("keypoint_off_projection", keypoints.projections, "keypoints with 3D positions"),
    Check("keypoint_off_object", keypoints.on_objects, "keypoints, and a mask, boxes or depth"),
    Check("occlusion_mismatch", space.occlusion_agrees, "the occlusion metric"),
    Check(images.IMAGE_CHECK, images.image_edges, "an image with clear edges, and a mask, depth or boxes in it"),
    Check(images.DEPTH_CHECK, images.depth_edges, None),
)
"""These are given each camera's `Frame`. The surest come first, since later ones skip what was found wrong."""

NEEDS = {each.name: each.needs for each in (*CAPTURE_CHECKS, *FRAME_CHECKS) if each.needs} | {
    "missing_object": "two lists of objects",
    "blank_labeler": "labels",
    "shared_image": "an image and labels",
    "image_in_two_splits": "an image",
}
"""What each check needs, those across captures included."""
