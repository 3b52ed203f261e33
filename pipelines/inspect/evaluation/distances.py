"""How far each scored object is from the camera."""

import contextlib

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.exporters.common.dense_labels import Depths
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.boxes import NO_ID
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.id_maps import runs
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.labels.masks import InstanceMaskColumns
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.inspect.evaluation.reading import Workers, frames_of


def distances_to(source: Subset, schema: Schema, captures: Array, ids: Array, workers: Workers) -> Array:
    """Metres to the centre of each object's 3D box, or else on average to its pixels. `captures` ascend."""
    distances, keys = np.full(len(ids), np.nan), object_keys(captures, ids)
    has_boxes = np.zeros(len(source), bool)
    for column in schema.of_kind(kinds.BOXES3D) if len(schema.of_kind(kinds.CAMERA)) < 2 else ():
        camera = links.camera_of(column, schema.values())
        records = source.records(Schema(filter(None, [column, camera])))
        objects = Objects.of(records[column.name]).identified()
        centres = objects.vectors("translation", 3)
        if Axes.of(column).is_world:
            if camera is None:
                continue
            cameras = Camera.of_batch(records[camera.name].combine_chunks().take(objects.owners), Axes.of(camera))
            centres = cameras.seen(centres[:, None], Axes.of(column))[:, 0]
        distances = np.fmin(distances, np.append(np.linalg.norm(centres, axis=1), np.nan)[objects.find(keys)])
        has_boxes |= ~objects.is_null
    lacks = ~has_boxes[captures] & (ids != NO_ID)
    if lacks.any() and schema.of_kind(kinds.INSTANCE) and schema.of_kind(kinds.DEPTH, kinds.RANGE):
        with contextlib.suppress(ArgumentError):  # several columns could serve
            distances[lacks] = _to_pixels(source, schema, captures[lacks], ids[lacks], workers)
    return distances


def _to_pixels(source: Subset, schema: Schema, captures: Array, ids: Array, workers: Workers) -> Array:
    chooser = ColumnChooser(schema, (), "", provenance=source.whole.provenance)
    depths, masks = Depths(chooser, as_points=True), InstanceMaskColumns(chooser, (), are_written=True)
    read = schema.select(sorted(chooser.used | chooser.consulted))
    places, starts = np.unique(captures, return_index=True)
    rows, ends, distances = source.row_array()[places], np.append(starts[1:], len(ids)), np.full(len(ids), np.nan)

    def fill(part: Array) -> None:
        for at, frame in zip(part, frames_of(read, source.whole.read(rows[part].tolist(), list(read))), strict=True):
            if (mask := masks.of(frame.records, frame, 0)) and (metres := _ranges(depths, frame)) is not None:
                distances[starts[at] : ends[at]] = _means(metres, mask.ids, ids[starts[at] : ends[at]])

    workers.map("Measuring distances", fill, len(rows), read)
    return distances


def _ranges(depths: Depths, frame: Frame) -> Array | None:
    """The distance to each pixel's surface, or 0. Without intrinsics, the depth stands in."""
    if (points := depths.points(frame)) is None:
        return depths.of(frame)
    x, y, z = np.moveaxis(points, 2, 0)
    return np.asarray(np.sqrt(x * x + y * y + z * z))


def _means(metres: Array, mask: Array, ids: Array) -> Array:
    """The mean over the pixels of each id that show a surface. NaN if there are none."""
    starts, _ = runs(mask)
    distinct, places = np.unique(ids, return_inverse=True)
    owners = first_places(distinct, mask.ravel()[starts].astype(np.int64)) + 1
    totals, counts = (
        np.bincount(owners, np.add.reduceat(each.ravel(), starts, dtype=np.float32), len(distinct) + 1)[1:]
        for each in (metres, metres > 0)
    )
    return np.asarray(totals / np.where(counts > 0, counts, np.nan))[places]
