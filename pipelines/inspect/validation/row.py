"""Running every check that one capture allows."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.model.captures import Key, Source
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits
from gtpipe.pipelines.inspect.validation import alignment, depth, files, keypoints, lists, masks, runs, space
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.capture import Capture
from gtpipe.pipelines.inspect.validation.duplicates import Digest, digests
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Cameras, Frame
from gtpipe.pipelines.inspect.validation.occlusion import occlusion
from gtpipe.pipelines.inspect.validation.semantic import semantic

_Check = Callable[[Frame], Iterable[Finding]]

_FILE_CHECKS = files.missing_files, files.sizes, files.blank_images
# The surest come first, since a label that one finds wrong is not used by the later ones.
_LABEL_CHECKS: tuple[_Check, ...] = (
    lists.repeats,
    masks.instances,
    masks.classes,
    lists.boxes_in_image,
    lists.labels,
    lists.pixel_counts,
    semantic,
    space.depth_in_boxes,
    space.boxes_in_view,
    depth.surfaces_agree,
    depth.objects_have_depth,
    keypoints.projections,
    keypoints.on_objects,
    occlusion,
)


@dataclass
class CheckedRow:
    """A capture's findings, and what the checks across captures need of it."""

    row: int
    key: Key | None = None
    split: str | None = None
    findings: list[Finding] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)
    absences: list[lists.Absence] = field(default_factory=list)
    blank: dict[str, bool] = field(default_factory=dict)
    classes_shown: set[str] = field(default_factory=set)
    classes_listed: set[tuple[str, str]] = field(default_factory=set)
    digests: list[Digest] = field(default_factory=list)
    pairs: list[alignment.Pair] = field(default_factory=list)

    def placed(self, finding: Finding) -> Finding:
        return dataclasses.replace(finding, capture=self.key, row=self.row)


def check_row(source: Source, applied: AppliedSteps, cameras: Cameras, row: int) -> CheckedRow:
    result = CheckedRow(row)
    try:
        result.key = source.read([row], []).key(0)
        capture = Capture(source, row, applied)
    except BucketError:
        raise
    except (DataError, StorageError) as error:
        result.findings.append(result.placed(files.unreadable(error)))
        return result
    result.checked = capture.checked
    result.split = (capture.values[SPLIT] or TRAIN) if has_splits(source.schema) else None
    findings = [files.unreadable(error, column) for column, error in capture.unreadable.items()]
    # Labels may hold any number, and NaN fails no test by accident.
    with np.errstate(all="ignore"):
        findings += [finding for check in _FILE_CHECKS for finding in check(capture)]
        result.findings += map(result.placed, findings)
        for frame in cameras.frames(capture):
            for finding in findings:
                frame.mark_wrong(finding.column, None)
            _check_frame(frame, result)
    return result


def _check_frame(frame: Frame, result: CheckedRow) -> None:
    aligned: _Check = functools.partial(alignment.aligned, pairs=result.pairs)
    for check in (*_LABEL_CHECKS, aligned):
        for finding in check(frame):
            result.findings.append(result.placed(finding))
            if finding.severity == "error":
                frame.mark_wrong(finding.column, finding.instance_id)
    result.absences += [each._replace(finding=result.placed(each.finding)) for each in lists.absences(frame)]
    result.blank |= runs.blank_columns(frame)
    result.classes_shown |= runs.classes_shown(frame)
    result.classes_listed |= lists.classes_listed(frame)
    result.digests += digests(frame)
