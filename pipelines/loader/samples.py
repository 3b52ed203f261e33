"""Samples of several captures: clips, and the views of a frame.

A sample goes by the row of its first capture, so it is shuffled, dealt and repeated as that row would be. Only at the
end does a visit to it become the numbers of its captures, which `SampleSource` reads.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import ArgumentError, GtpipeWarning, PipelineError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Source, SourceView
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import match_name
from gtpipe.perception.views.clips import Frames, find_frames
from gtpipe.perception.views.splits import SPLIT, splits_of
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.loader.earlier_steps import check_shared_draws, check_stored_flow
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.loader.sample_shape import SampleShape
from gtpipe.pipelines.loader.stereo import ViewOrder
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.trace.rng import FIRST_SENSOR, FIRST_STEP, REPEAT

# Putting views in order costs much the same Python for few samples as for many.
_SAMPLES_AT_ONCE = 256


def for_samples(pipeline: Pipeline, shape: SampleShape | None) -> Pipeline:
    """The pipeline as a loader of such samples runs it: disparity and flow lead to a sample's other captures."""
    if shape is None:
        return pipeline
    steps = [step.for_samples(shape.views or (), shape.stride) for step in pipeline.steps]
    return dataclasses.replace(pipeline, steps=steps)


class SampleSource(SourceView):
    """A source that is read by the numbers of the captures of visits to samples.

    Such a number counts the visit, then the frame from the sample's first on, and then the view.
    """

    def __init__(self, inner: Source, frames: Frames, most_frames: int, first_view: str | None) -> None:
        super().__init__(inner, inner.schema, {})
        self._frames, self._most_frames, self._first_view = frames, most_frames, first_view
        self._frame_of_row = np.zeros(len(inner), np.int64)
        self._frame_of_row[frames.rows[:, 0]] = np.arange(len(frames.rows))

    def first_frames(self, visits: Array) -> Array:
        return np.asarray(self._frame_of_row[visits % len(self._inner)])

    def numbers(self, visits: Array, offsets: Array) -> Array:
        """(visits, frames, views), for the frames that lie (visits, frames) `offsets` after each first one."""
        views = self._frames.rows.shape[1]
        return np.asarray((visits[:, None] * self._most_frames + offsets)[..., None] * views + np.arange(views))

    def rows_of(self, numbers: Array) -> Array:
        """The rows of the inner source."""
        frames, views = np.divmod(numbers, self._frames.rows.shape[1])
        visits, offsets = np.divmod(frames, self._most_frames)
        return np.asarray(self._frames.rows[self.first_frames(visits) + offsets, views])

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        numbers = np.asarray(rows, np.int64)
        visits = numbers // (self._most_frames * self._frames.rows.shape[1])
        captures = self._inner.read(self.rows_of(numbers).tolist(), columns)
        records, view = captures.records, self._first_view
        sensors = records["sensor"] if view is None else pa.repeat(pa.scalar(view, pa.string()), len(numbers))
        records = records.append_column(FIRST_SENSOR, sensors).append_column(REPEAT, [visits // len(self._inner)])
        steps = self._frames.steps[self.first_frames(visits)]
        return Captures(records.append_column(FIRST_STEP, [steps]), captures.tensors)


class Samples:
    """The samples that a loader's rows make. With `by_source`, none joins rows of two items of the list `src`."""

    def __init__(self, loading: Loading, shape: SampleShape, by_source: bool = False) -> None:
        if loading.plan.rows_a_capture > 1:
            raise PipelineError(
                "'crop_objects' makes a row for each object, and a sample needs one for each capture. Make the crops "
                "with `process`, whose result gives clips and views of each object."
            )
        check_shared_draws(loading.source.provenance, shape)
        check_stored_flow(loading.plan.reads, loading.source.provenance, shape)
        items = loading.item_of_rows() if by_source else np.zeros(len(loading.rows), np.int8)
        self.identity = shape, xxhash.xxh3_128_intdigest(items.tobytes())
        views, self._frames = loading.survey(self.identity, lambda: _frames_of(loading, shape, items))
        self.axes, self.size = shape.axes, math.prod(shape.axes)
        """Their lengths, and the number of captures in a sample."""
        self._length, self._hops = shape.clip or 1, self._frames.hops(shape.stride)
        is_first = self._frames.start_clips(self._length, shape.stride)
        self.places = np.flatnonzero(np.isin(loading.rows, self._frames.rows[is_first, 0]))
        """Where the first capture of each stands among the loader's rows."""
        self._rows, self._is_random = loading.rows, loading.plan.selects_at_random
        self._most_frames = (self._length - 1) * int(self._hops[is_first].max(initial=0)) + 1
        self.source = SampleSource(loading.source, self._frames, self._most_frames, views[0] if views else None)
        self._order = ViewOrder.of(loading, self.source) if shape.is_stereo else None

    def count(self, visits: Array, count_rows: Callable[[Array], Array]) -> Array:
        """1 for each visit whose sample is still whole after the steps that drop rows, and 0 for the others."""
        first = self.source.first_frames(visits)
        spans = (self._length - 1) * self._hops[first]

        def are_kept(starts: Array, offsets: Array) -> Array:
            numbers = self.source.numbers(starts, offsets)
            return np.asarray(count_rows(numbers.ravel()).reshape(numbers.shape).all(axis=(1, 2)))

        if self._is_random:  # a capture then fares differently in each sample
            return are_kept(visits, np.minimum(np.arange(self._most_frames), spans[:, None])).astype(np.int8)
        dropped = np.append(0, np.cumsum(~are_kept(self._frames.rows[:, 0], np.zeros(1, np.int64))))
        return np.asarray(dropped[first + spans + 1] == dropped[first], np.int8)

    def weights(self, of_rows: Array) -> Array:
        """Each sample's weight, from those of the loader's rows: the mean of its captures', or 0 if one has 0."""
        by_row = np.zeros(len(self.source))
        by_row[self._rows] = of_rows
        first = self.source.first_frames(self._rows[self.places])
        mean, is_wanted = np.zeros(len(first)), np.ones(len(first), bool)
        for frame in range(self._length):
            own = by_row[self._frames.rows[first + frame * self._hops[first]]]
            mean += (own / self.size).sum(axis=1)
            is_wanted &= own.all(axis=1)
        return mean * is_wanted

    def numbers(self, visits: Array, seed: int, epoch: int) -> Array:
        """(visits, captures): what to read from `source`, frame by frame, with the views in the order to give them."""
        offsets = self._hops[self.source.first_frames(visits), None] * np.arange(self._length)
        numbers = self.source.numbers(visits, offsets)
        if self._order:
            order = self._order.of_samples(numbers[:, 0], self.source.rows_of(numbers[:, 0]), seed, epoch)
            numbers = np.take_along_axis(numbers, order[:, None], axis=2)
        return numbers.reshape(len(visits), -1)

    def in_groups(self, visits: Array, ends: Sequence[int], seed: int, epoch: int) -> Iterator[list[int]]:
        """As `numbers`, for each group of the visits. `ends` has 0 and the end of each."""
        done, numbers = 0, np.empty((0, self.size), np.int64)
        for start, end in itertools.pairwise(ends):
            if end > done + len(numbers):
                done, numbers = start, self.numbers(visits[start : max(end, start + _SAMPLES_AT_ONCE)], seed, epoch)
            yield numbers[start - done : end - done].ravel().tolist()


def _frames_of(loading: Loading, shape: SampleShape, items: Array) -> tuple[list[str] | None, Frames]:
    """The sensors that the views name, and the frames of the loader's rows. Raises if these make no sample."""
    rows, places = np.unique(loading.rows, return_index=True)
    schema = loading.source.schema
    names = [column.name for column in schema.values() if column.kind in kinds.KEYS]
    names += [column.name for column in schema.of_kind(kinds.TEXT) if column.name == SPLIT]
    keys = Subset(loading.source, rows).records(schema.select(names))
    if SPLIT in names:
        keys = keys.drop_columns(SPLIT).append_column(SPLIT, splits_of(keys))
    views = list(_sensors(shape.views, keys["sensor"].unique().to_pylist())) if shape.views and len(rows) else None
    frames = find_frames(rows, keys.append_column("\0source", [items[places]]), views)
    if len(rows):
        firsts = frames.rows[frames.start_clips(shape.clip or 1, shape.stride), 0]
        if not len(firsts):
            raise ArgumentError(_why_no_sample(frames, shape))
        used = set(keys["run"].take(np.searchsorted(rows, firsts)).unique().to_pylist())
        if idle := [run for run in keys["run"].unique().to_pylist() if run not in used]:
            message = f"Runs left out, since they lack a view or are too short for a clip: {len(idle):,}."
            warnings.warn(f"{message} The first is '{idle[0]}'.", GtpipeWarning, stacklevel=2)
    return views, frames


def _sensors(typed: Iterable[str], known: Sequence[str]) -> Iterator[str]:
    seen = set()
    for view in typed:
        if (name := match_name(view, known)) is None:
            raise ArgumentError(f"'views': there is no sensor '{view}'. {suggest(view, known)}")
        if name in seen:
            raise ArgumentError(f"'views' has '{name}' twice. Name each sensor once.")
        seen.add(name)
        yield name


def _why_no_sample(frames: Frames, shape: SampleShape) -> str:
    if not len(frames.rows):
        return "No frame has all of the 'views' in one split. Name sensors that capture at the same steps of a run."
    spacing = int(np.gcd.reduce(frames.spacings))
    if spacing and shape.stride % spacing:
        return f"There is no clip: the frames are {spacing:,} steps apart. Make 'stride' a multiple of that."
    return (
        f"There is no clip of {shape.clip:,} frames with a stride of {shape.stride:,}: the longest without a gap has "
        f"{frames.longest_clip(shape.stride):,}. Lower 'clip' or 'stride', or render more steps of each sequence."
    )
