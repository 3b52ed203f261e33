"""Refusing a dataset of predictions whose provenance shows that it was made for other images than the truth's."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.provenance import Provenance, applied_steps, drawn_runs, outline, outlines, pipelines
from gtpipe.perception.views.scenes import run_digests
from gtpipe.pipelines.steps import STEPS
from gtpipe.pipelines.steps.randomness import RandomStep

_WRITTEN = "rows"
_MOVING_NOTHING = "leave", "fill", "mask_fill", "antialias"


def other_run(predicted: Provenance, true: Provenance) -> str | None:
    """A name that the two have for different renders. Unity calls every run `solo`, so their keys are equal."""
    own, others = _renders(predicted), _renders(true)
    return min((run for run in own.keys() & others.keys() if own[run] != others[run]), default=None)


def _renders(provenance: Provenance) -> dict[str, str]:
    """The digests of a renderer's runs. Photos and a user's own rows have keys that say more, and may be relabelled."""
    if any(each.get("format") == _WRITTEN for each in provenance):
        return {}
    # A digest that was taken late may be that of processed images.
    unsure = {each.get("run") for each in provenance if each.get("format") == "photos" or each.get("is_late")}
    unsure |= drawn_runs(provenance)
    return {run: digest for run, digest in run_digests(provenance).items() if run not in unsure}


class _Move(NamedTuple):
    """A step that moved the frame."""

    name: str
    pipeline: str
    """Its digest."""
    settings: Mapping[str, Any] | None
    """If they alone say what it did. None for a random step, and for one that only an export's outline names."""
    seeds: frozenset[object]
    """For a random step, those that its pipeline is known to have run with."""

    def is_among(self, others: "list[_Move]") -> bool:
        """Whether its pipeline also made those, with the same draws."""
        return any(
            each.pipeline == self.pipeline and not (self.seeds and each.seeds and self.seeds != each.seeds)
            for each in others
            if each.name == self.name
        )


def check_same_frames(place: str, column: str, predicted: Provenance, true: Provenance, can_scale: bool) -> None:
    """Raise if steps have moved a predicted column and the truth apart, in a way that scaling does not undo."""
    # What `write` stored has no history. The user made it for the truth that they give.
    if all(each["format"] == _WRITTEN for each in predicted if "format" in each) and not outlines(predicted):
        return
    sides = list(_moves(predicted, column)), list(_moves(true, None))
    own, others = ([each for each in one if not each.is_among(other)] for one, other in (sides, sides[::-1]))
    while own and others and own[0].settings and own[0].settings == others[0].settings:
        del own[0], others[0]
    names = [[each.name for each in side] for side in (own, others)]
    if apart := [name for side in names for name in side if not (can_scale and name == "resize")]:
        in_both = all(apart[0] in side for side in names)
        cause = f"'{apart[0]}' has moved each in its own way" if in_both else f"only one has been through '{apart[0]}'"
        raise ArgumentError(
            f"{place} does not lie over the truth's frames, since {cause}. Run the model on the truth's frames, "
            "or keep the labels in its pipeline and give the result as the source."
        )


def _moves(provenance: Provenance, column: str | None) -> Iterator[_Move]:
    """Yield the steps that moved a column, the oldest first."""
    recorded = {outline(each)["digest"]: each for each in pipelines(provenance)}
    for each in outlines(provenance):
        pipeline = recorded.get(digest := str(each.get("digest")))
        seeds = frozenset(str(one["seed"]) for one in provenance if "seed" in one and one.get("pipeline") == pipeline)
        for step in _not_undone(pipeline, column) if pipeline else [{"use": name} for name in each["steps"]]:
            if (kind := STEPS.get(name := str(step.get("use")))) and kind.moves_labels:
                is_random = issubclass(kind, RandomStep) or "is_alternative" in step
                settings = {key: value for key, value in step.items() if key not in _MOVING_NOTHING}
                is_known = pipeline and not is_random
                yield _Move(name, digest, settings if is_known else None, seeds if is_random else frozenset())


def _not_undone(pipeline: Mapping[str, Any], column: str | None) -> list[Mapping[str, Any]]:
    """A recorded pipeline's steps, without those that `detections` undid for that column."""
    steps: list[Mapping[str, Any]] = []
    for step in applied_steps([{"pipeline": pipeline}]):
        steps.append(step)
        name = step.get("use")
        if name == "detections" and step.get("output", name) == column and step.get("frame", "source") == "source":
            steps = []
    return steps
