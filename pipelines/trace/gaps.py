"""Gaps: what a capture can lack, such as a column that is null.

A step may ask whether a column is there, and do something else if it is not. The plan then traces the steps again for
the captures that have that gap, so each row is processed as it would be alone.
"""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.host import Host, SourceColumn
from gtpipe.sentis.graph.tracing import Symbol, ancestors

Origins = tuple[tuple[str, ...], ...]
"""Groups of the source's columns. What is made of them is null where all of any one group are."""
_SIDES = "width", "height"


class NoFrameSize(DataError):
    """A step needs the size of the frame, and the capture has neither an image nor a camera that gives it."""


@dataclass(frozen=True)
class Gap:
    """A null in a column of the source. A subclass is something else that a capture can lack."""

    column: str

    def rows(self, captures: Captures) -> Array | None:
        """For each capture, whether it has this gap. None if none has."""
        if (tensors := captures.tensors.get(self.column)) is not None:
            return tensors.is_null() if tensors.has_nulls else None
        records = captures.records[self.column]
        return np.asarray(records.is_null()) if records.null_count else None


class NoCameraSize(Gap):
    """A camera that is null, or does not state its size."""

    def rows(self, captures: Captures) -> Array | None:
        chunks = captures.records[self.column].chunks
        if all(numbers(each, side).min(initial=1) > 0 for each in chunks for side in _SIDES):
            return None
        return np.asarray(~(np.concatenate(list(map(camera_sizes, chunks))) > 0).all(axis=1))


class DistortedCamera(Gap):
    """A camera that is no pinhole, since its lens distorts."""

    def rows(self, captures: Captures) -> Array | None:
        found = [Camera.of_batch(each).is_distorted[:, 0] for each in captures.records[self.column].chunks]
        return np.concatenate(found) if any(map(np.any, found)) else None


class Presence:
    """Tells which columns are null in the captures that have certain gaps, and remembers what it was asked."""

    def __init__(self, source: Iterable[str], gaps: frozenset[Gap]) -> None:
        self.gaps = gaps
        self.asked: set[Gap] = set()
        """The gaps that would have changed an answer. Captures that have any need a plan of their own."""
        self.of_hosts: dict[str, Origins] = {name: ((name,),) for name in source}
        """The origins of the columns that are host values."""
        self._of_loaded: dict[Symbol, Origins] = {}
        self._lenses: dict[Origins, bool] = {}

    def of_partner(self, source: Iterable[str], suffix: str) -> "Presence":
        """The same for a partner, whose columns have this suffix. What either is asked, both remember."""
        presence = copy.copy(self)
        presence.of_hosts = {name: ((name + suffix,),) for name in source}
        return presence

    def load(self, symbol: Symbol, name: str, tensors: Host) -> None:
        """Note that the symbol has the values of that column."""
        self._of_loaded[symbol] = (
            ((tensors.name,),) if isinstance(tensors, SourceColumn) else self.of_hosts.get(name, ())
        )

    def load_all(self, symbol: Symbol, columns: Sequence[SourceColumn]) -> None:
        """Note that the symbol is null where any of these columns is."""
        self._of_loaded[symbol] = tuple((column.name,) for column in columns)

    def origins(self, name: str, value: Host | Symbol) -> Origins:
        """The source's columns that decide whether this one is null."""
        if isinstance(value, Host):
            return self.of_hosts.get(name, ())
        return tuple(dict.fromkeys(group for each in ancestors([value]) for group in self._of_loaded.get(each, ())))

    def is_null(self, origins: Origins) -> bool:
        """Whether what is made from these columns is null."""
        return any(all(self._has(Gap(name)) for name in group) for group in origins)

    def states_size(self, camera: str) -> bool:
        """Whether a camera column gives the size of its frame."""
        return not any(self._has(NoCameraSize(name)) for group in self.of_hosts[camera] for name in group)

    def is_distorted(self, camera: str) -> bool:
        """Whether the cameras of a column may distort."""
        if (origins := self.of_hosts[camera]) in self._lenses:
            return self._lenses[origins]
        return any(self._has(DistortedCamera(name)) for group in origins for name in group)

    def set_distorted(self, camera: str, is_distorted: bool) -> None:
        """Note that a step has given the cameras of a column another lens."""
        self._lenses[self.of_hosts[camera]] = is_distorted

    def _has(self, gap: Gap) -> bool:
        self.asked.add(gap)
        return gap in self.gaps


def where_all_null(parts: Sequence[Origins]) -> Origins:
    """The origins of what is null only where all of these are. With none, it never is."""
    return tuple(tuple(itertools.chain(*groups)) for groups in itertools.product(*parts)) if parts else ()


def camera_sizes(cameras: pa.StructArray) -> Array:
    """(width, height) for each, with NaN where it is not stated."""
    return np.array([numbers(cameras, side) for side in _SIDES], float).T.copy()
