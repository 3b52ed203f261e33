"""What `validate` reports."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gtpipe.perception.model.captures import Key

Severity = Literal["error", "note"]

MOST_KEPT = 100_000

NEEDS = {
    "wrong_size": "a camera and an image or mask",
    "blank_image": "an image",
    "duplicate_object": "a list of objects",
    "no_pixels": "an instance mask and its list",
    "unlisted_color": "a mask",
    "shared_color": "a mask with a list of colours",
    "box_outside_image": "2D boxes and the image's size",
    "box_misses_mask": "2D boxes and an instance mask",
    "missing_object": "two lists of objects",
    "label_mismatch": "two lists of labelled objects",
    "pixel_count": "pixel counts, and an instance mask or 2D boxes",
    "semantic_mismatch": "a semantic mask, and an instance mask or boxes",
    "depth_outside_box": "depth and 3D boxes",
    "box3d_misses_object": "3D boxes, and an instance mask or 2D boxes",
    "depth_misses_object": "depth, and a mask or 2D boxes",
    "depth_mismatch": "positions, or two columns of depth",
    "keypoint_off_projection": "keypoints with 3D positions",
    "keypoint_off_object": "keypoints, and a mask, boxes or depth",
    "occlusion_mismatch": "the occlusion metric",
    "image_misses_labels": "an image with clear edges, and a mask, depth or boxes in it",
    "shared_image": "an image and labels",
    "image_in_two_splits": "an image",
    "blank_labeler": "labels",
}
"""The checks that cannot be made on every capture, and what each needs."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong; or, as a note, that looks wrong and is meant."""

    check: str
    message: str
    severity: Severity = "error"
    column: str | None = None
    instance_id: int | None = None
    capture: Key | None = None
    """None for a file, or for a run or the dataset as a whole."""
    row: int | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"capture": self.capture and self.capture._asdict()}


@dataclass(frozen=True)
class Coverage:
    """On how many captures a check could be made. It says nothing about the others."""

    check: str
    captures: int
    needs: str


@dataclass(frozen=True)
class Validation:
    """Findings in row order, after those of no capture."""

    captures: int
    errors: int
    notes: int
    findings: Sequence[Finding]
    """Of each check and severity the first 100,000. `errors` and `notes` count all."""
    coverage: Sequence[Coverage] = ()

    @property
    def ok(self) -> bool:
        return not self.errors

    def to_json(self) -> dict[str, Any]:
        counts = {"ok": self.ok, "captures": self.captures, "errors": self.errors, "notes": self.notes}
        return counts | {
            "findings": [finding.to_json() for finding in self.findings],
            "coverage": [dataclasses.asdict(each) for each in self.coverage],
        }
