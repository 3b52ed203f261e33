"""The functions that write. Their parameters are declared in `options`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from typing import cast

from gtpipe.perception.dataset import Dataset, find_sources
from gtpipe.perception.model.captures import Captures, SourceView
from gtpipe.perception.readers.base import skips_damage
from gtpipe.perception.readers.tensors.spool import spooled
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.writing.options import ConvertOptions, OutputOptions, ProcessOptions, WriteOptions, taking
from gtpipe.pipelines.writing.writer import Result, Writer, count_notes


@taking(ConvertOptions)
def convert(options: ConvertOptions) -> Result:
    """Write `src` at `dst`, as a dataset or as an export. After an interruption, the same call resumes.

    Returns:
        What was read, written and skipped.

    Raises:
        UsageError: An option is wrong, `src` does not exist, or `dst` is taken.
        DataError: A capture is damaged and `on_error` is "stop", or there is a warning and `strict` is set.
        StorageError: A disk or a bucket refused a read or a write.
        ClusterError: The Ray cluster cannot be used.
    """
    return _process(ProcessOptions(**vars(options), pipeline=None, backend="cpu"))


@taking(ProcessOptions)
def process(options: ProcessOptions) -> Result:
    """Run a pipeline over `src` and write the result at `dst`. After an interruption, the same call resumes.

    Returns:
        What was read, written and skipped. After a dry run, its `plan` says what would be done.

    Raises:
        PipelineError: The pipeline cannot be read, or does not fit the source.
        BackendError: The GPU was asked for and cannot be used.
        GtpipeError: Any of the errors of `convert`.
    """
    return _process(options)


@taking(WriteOptions)
def write(options: WriteOptions) -> Result:
    """Write your own rows at `dst`, as a dataset or as an export.

    Returns:
        What was written.

    Raises:
        UsageError: An option is wrong, the rows do not fit one schema, or `dst` is taken.
        StorageError: A disk or a bucket refused a write.
    """
    shared = {field.name: getattr(options, field.name) for field in fields(OutputOptions)}
    writer = Writer(ProcessOptions([], options.dst, None, backend="cpu", **shared))
    with writer.prepared(sources=[]):
        rows, origin, counts = options.rows, None, Counter[str]()
        if isinstance(rows, Dataset):  # its splits and its provenance go along
            origin = writer.with_splits_of_whole(find_sources(rows).open()).with_split_column()
            rows = Dataset(origin if origin.columns is None else Subset(_ChosenColumns(origin, counts), origin.rows))
        with spooled(
            rows,
            writer.output.path,
            options.kinds,
            options.labels,
            joints=options.joints,
            cameras=options.cameras,
            masks=options.masks,
            origin=origin,
        ) as source:
            source.notes = [*source.notes, *count_notes(counts)]
            return writer.write(Subset.of(source))


def _process(options: ProcessOptions) -> Result:
    writer, sources = Writer(options), find_sources(options.src, options.images)
    with writer.prepared(sources.paths) as cache_folder:
        subset = sources.open(
            skip_damaged=skips_damage(options.on_error),
            progress=options.progress,
            tensors=options.tensors,
            kinds=options.kinds,
            assign_splits=False,
            cache_folder=cache_folder,
        )
        return writer.write(subset)


class _ChosenColumns(SourceView):
    """The columns that a dataset was opened with, as `convert` gives them: with the boxes that only the others show.

    This comes before the declarations of `write`, which may rename the classes by which those boxes are found.
    """

    def __init__(self, subset: Subset, counts: Counter[str]) -> None:
        plan = Plan(Pipeline(), subset.whole.schema, selected=subset.columns, provenance=subset.whole.provenance)
        super().__init__(subset.whole, plan.schema, {"columns": subset.columns})
        self._runner, self._counts = serial_runner(subset.whole, plan), counts

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        # A plan without steps drops no row.
        return cast(Captures, self._runner.compute(self._runner.read(rows), counts=self._counts))
