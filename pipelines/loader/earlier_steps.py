"""What the steps that a dataset was processed with have done to its clips and views."""

from collections.abc import Mapping
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.provenance import Provenance, applied_steps
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.loader.sample_shape import SampleShape
from gtpipe.pipelines.steps import STEPS
from gtpipe.pipelines.steps.affine import Flip, Rotate90
from gtpipe.pipelines.steps.crops import CropObjects
from gtpipe.pipelines.steps.custom.numpy_step import MOVES_AT_RANDOM
from gtpipe.pipelines.steps.motion import OpticalFlow
from gtpipe.pipelines.steps.randomness import RandomStep


def check_shared_draws(provenance: Provenance, shape: SampleShape) -> None:
    """Raise if a random step has moved the captures of a sample each in its own way, unless it was told to."""
    needed = "sequence" if shape.is_video else "frame" if shape.is_stereo else None
    for step in applied_steps(provenance) if needed else ():
        if _moves_at_random(step) and step.get("same_for") not in (needed, "sequence", "capture"):
            name = f"'{step['use']}' in 'one_of'" if step.get("is_alternative") else f"'{step['use']}'"
            raise ArgumentError(
                f"The source was processed with {name}, which drew anew for each "
                f"{step.get('same_for') or 'capture'}, so those of a sample do not fit together. Move the step to the "
                f"loader, or process with same_for = '{needed}'. If that is what you want, set same_for = 'capture'."
            )


def check_stored_flow(read: Schema, provenance: Provenance, shape: SampleShape) -> None:
    """Raise if a flow among the columns that are `read` from the source does not lead to a clip's next frame."""
    crops_or_flows = (_class_of(step) for step in applied_steps(provenance))
    is_cropped = [each for each in crops_or_flows if each in (CropObjects, OpticalFlow)][-1:] == [CropObjects]
    for column in read.values() if shape.is_video else ():
        stride = column.details.get(kinds.STRIDE, 1 if column.kind in (kinds.FLOW, kinds.SCENE_FLOW) else None)
        remedy = "Leave it out with `columns` or 'keep', or work it out anew with the step 'optical_flow'."
        if stride and is_cropped:
            raise ArgumentError(
                f"The source's '{column.name}' does not lead from frame to frame of a clip, since 'crop_objects' has "
                f"cut each at another place. {remedy}"
            )
        if stride and stride != shape.stride:
            raise ArgumentError(
                f"The source's '{column.name}' spans {stride} step(s), but the frames of a clip are {shape.stride:,} "
                f"apart. {remedy} Or pass stride={stride}."
            )


def may_be_reversed(provenance: Provenance) -> bool:
    """Whether a step may have put a left camera to the right of its partner."""
    return any(issubclass(_class_of(step), Flip | Rotate90) for step in applied_steps(provenance))


def _class_of(step: Mapping[str, Any]) -> type:
    return STEPS.get(str(step.get("use")), object)


def _moves_at_random(step: Mapping[str, Any]) -> bool:
    kind = _class_of(step)
    is_random = issubclass(kind, RandomStep) and not (issubclass(kind, Flip) and step.get("probability") == 1)
    # An object's crops differ from capture to capture in any case.
    moves = getattr(kind, "moves_labels", False) and kind is not CropObjects
    return bool(step.get(MOVES_AT_RANDOM) or (moves and (is_random or step.get("is_alternative"))))
