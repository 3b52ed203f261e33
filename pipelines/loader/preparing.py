"""Opening a loader's source and making its plan, or taking an earlier loader's where nothing has changed."""

import os
import pickle
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from gtpipe.errors import GtpipeError
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.locations import absolute, as_locations, local_path, real, storage_at
from gtpipe.perception.io.storage import Storage
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.manifest import Layout, load_manifest, manifest_names
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.loader.reuse import kept
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import FunctionStep


class Description(NamedTuple):
    """Hashes of a source's columns and of its history."""

    schema: int
    provenance: int


_descriptions = weakref.WeakKeyDictionary[Source, Description]()


class Opened:
    """A loader's `src`, and the rows of its split."""

    def __init__(self, src: SourceLike, split: str | None) -> None:
        self._sources = find_sources(src)
        self.given = self._sources.open(warn=True)
        self.subset = self.given.for_training(split)

    @cached_property
    def members(self) -> list[Array]:
        """For each item of `src`, the places of its rows in `given`."""
        return self._sources.places_in(self.given)

    @cached_property
    def in_split(self) -> Array:
        """The places of the split's rows in `given`."""
        return np.flatnonzero(np.isin(self.given.row_array(), self.subset.row_array()))

    def item_of_rows(self) -> Array:
        """For each row of the split, the item of `src` that it comes from."""
        items = np.empty(len(self.given), np.int64)
        for at, places in enumerate(self.members):
            items[places] = at
        return np.asarray(items[self.in_split])


def open_split(src: SourceLike, split: str | None) -> Opened:
    """Open the rows to train on. Datasets on a disk stay open, with their labels, until a manifest changes."""

    def opened() -> Opened:
        return Opened(src, split)

    given = src if isinstance(src, list | tuple) else [src]
    if not all(isinstance(each, str | os.PathLike) for each in given):
        return opened()
    paths = as_locations(given, "src")
    if not all(map(local_path, paths)):
        return opened()
    storages = list(map(storage_at, paths))
    versions = tuple(map(_version, storages))
    if None in versions:
        return opened()

    def maps_no_file() -> bool:
        # Windows could not delete a plain dataset for as long as it was kept.
        return all(load_manifest(each).layout is not Layout.PLAIN for each in storages)

    key = tuple((path, absolute(path), real(path)) for path in paths), versions, repr(split)
    return kept().get(kept().sources, key, opened, maps_no_file)


def _version(storage: Storage) -> int | None:
    """A hash of a dataset's newest manifest, which vouches for every other file. None if it is no finished dataset."""
    try:
        names = manifest_names(storage)
        content = names and storage.read(names[0])
    except GtpipeError:  # opening it says what is wrong
        return None
    return xxhash.xxh3_128_intdigest(content) if content else None


def description_of(source: Source) -> Description:
    """Hash what a source says of itself, once. The provenance of many merged runs is large."""
    if source not in _descriptions:
        schema, provenance = pickle.dumps(source.schema), ascii(source.provenance).encode()
        _descriptions[source] = Description(*map(xxhash.xxh3_128_intdigest, (schema, provenance)))
    return _descriptions[source]


def make_plan(pipeline: Pipeline, subset: Subset, columns: Iterable[str] | None) -> Plan:
    """Make a loader's plan, or take one that was made of equal arguments, with its kernels.

    A user's function is always traced again, since the variables that it reads may have changed.
    """
    source, asked = subset.whole, (pipeline, None if columns is None else list(columns))

    def made(steps: Pipeline, names: list[str] | None) -> Plan:
        return Plan(steps, source.schema, names, subset.schema, complete_boxes=True, provenance=source.provenance)

    if any(isinstance(step, FunctionStep) for step in pipeline.all_steps):
        return made(*asked)
    try:
        pickled = pickle.dumps(asked)
    except (pickle.PicklingError, TypeError, AttributeError):
        return made(*asked)
    # From a copy, so that a kept plan does not see later changes to a list or an array among the settings.
    key = pickled, description_of(source), tuple(subset.schema)
    return kept().get(kept().plans, key, lambda: made(*pickle.loads(pickled)))
