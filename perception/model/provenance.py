"""Reading a dataset's provenance: the records of where it came from and what was done to it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import xxhash

Provenance = Sequence[Mapping[str, Any]]
"""JSON records of where the data came from and what was done to it, oldest first."""

BY_PLACE_KEY = "numbered_by_place"
"""In a run's record: true if its sequences are just the places of its rows, so that a new row can shift them."""

PIPELINES_KEY = "gtpipePipelines"
"""In the metadata of a SOLO run that gtpipe wrote."""

CONVERTED_KEY = "gtpipeConvertedFrom"
"""In a SOLO frame that gtpipe wrote and Unity did not render: the format that it came from."""

OUTLINES_KEY = "pipelines"
"""In export.json, and in the record of a run that was read from such an export: what `outlines` gave for it."""

PASTING_STEPS = "copy_paste", "mosaic"
"""The steps that bring objects of other captures into a capture."""

COMPOSITE_STEPS = *PASTING_STEPS, "background"
"""The steps that put other images into a capture."""

_SHARING = [None, "capture", "frame", "sequence"]  # a step's `same_for`, from the narrowest on


def was_processed(provenance: Provenance) -> bool:
    """Whether any step has been applied, so that `metrics` and `extras` may be out of date."""
    return any(pipeline.get("step") for pipeline in pipelines(provenance))


def pipelines(provenance: Provenance) -> list[Mapping[str, Any]]:
    """The pipelines that changed the data, oldest first, including those from before an export to SOLO."""
    found = []
    for record in provenance:
        earlier = run_metadata(record).get(PIPELINES_KEY)
        found += [*(earlier if type(earlier) is list else ()), record.get("pipeline")]
    return [each for each in found if type(each) is dict and (each.get("step") or each.get("keep") is not None)]


def outline(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    """A pipeline's digest and the names of its steps. An export holds no more, since settings may name files."""
    digest = xxhash.xxh3_64_hexdigest(json.dumps(pipeline, sort_keys=True).encode())
    return {"digest": digest, "steps": [str(step.get("use")) for step in applied_steps([{"pipeline": pipeline}])]}


def outlines(provenance: Provenance) -> list[dict[str, Any]]:
    """The outline of each pipeline that has steps, once, including those from before an export for a trainer."""
    stated = [each for record in provenance if type(own := record.get(OUTLINES_KEY)) is list for each in own]
    found = [each for each in stated if type(each) is dict and type(each.get("steps")) is list]
    found += map(outline, pipelines(provenance))
    return list({str(each.get("digest")): each for each in found if each["steps"]}.values())


def recorded_steps(provenance: Provenance) -> list[Mapping[str, Any]]:
    """The steps that the data went through, oldest first.

    Each `one_of` is followed by its alternatives. They are marked `is_alternative`, and their `same_for` says who
    shares both the choice and their own draws.
    """
    return [step for pipeline in pipelines(provenance) for step in _with_alternatives(pipeline.get("step"))]


def _with_alternatives(steps: object, one_of: Mapping[str, Any] | None = None) -> Iterator[Mapping[str, Any]]:
    for step in (each for each in steps if type(each) is dict) if type(steps) is list else ():
        if one_of:
            outer, own = one_of.get("same_for"), step.get("same_for") or one_of.get("same_for")
            narrowest = next((each for each in _SHARING if each in (outer, own)), None)
            step = step | {"same_for": narrowest, "is_alternative": True}
        yield step
        if step.get("use") == "one_of" and step.get("probability") != 0:
            yield from _with_alternatives(step.get("steps"), step)


def drawn_runs(provenance: Provenance) -> set[str]:
    """The runs whose labels may have been drawn by hand: a box is near its mask, and an object need not have one."""
    return {str(record.get("run")) for record in provenance if record.get("format") in ("coco", "yolo", "voc")}


def run_metadata(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metadata.json of the run that a record describes. Empty for any other record."""
    metadata = files.get("metadata.json") if type(files := record.get("files")) is dict else None
    return metadata if type(metadata) is dict else {}


def applied_steps(provenance: Provenance) -> list[Mapping[str, Any]]:
    """The `recorded_steps` but for those that passed over every capture."""
    return [step for step in recorded_steps(provenance) if 0 not in (step.get("probability"), step.get("share"))]


def pasting_step(provenance: Provenance) -> str | None:
    """The name of a step that has brought objects of other captures into the captures."""
    return next((step["use"] for step in applied_steps(provenance) if step.get("use") in PASTING_STEPS), None)


def step_that_mixed_scenes(provenance: Provenance) -> str | None:
    """The name of a step after which a sequence's captures show different worlds: composed, or only some mirrored."""
    for step in applied_steps(provenance):
        if step.get("use") in COMPOSITE_STEPS or mirrors_some_captures(step):
            return str(step.get("use"))
    return None


def mirrors_some_captures(step: Mapping[str, Any]) -> bool:
    """Whether one of the `applied_steps` may mirror some captures of a sequence and not others."""
    is_random = step.get("use") == "random_flip" or (step.get("use") == "flip" and "is_alternative" in step)
    return is_random and step.get("same_for") != "sequence"


def runs_without_lasting_ids(provenance: Provenance) -> set[str]:
    """The runs in which an object's instance id is only its place in each capture's list."""
    return {str(record.get("run")) for record in provenance if record.get("format") == "bop" and "run" in record}
