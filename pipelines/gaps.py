"""What a capture can lack. Captures with different gaps get different plans."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.captures import AlikeCells, Captures
from gtpipe.perception.element_type import Array
from gtpipe.pipelines.records import numbers


class NoFrameSize(DataError):
    """A step needs the size of the frame, and the capture has neither an image nor a camera that gives it."""


class Gap(NamedTuple):
    """A null in a column of the source; with `in_size`, a camera that is null or does not state its size."""

    column: str
    in_size: bool = False

    def rows(self, captures: Captures) -> Array | None:
        """For each capture, whether it has this gap. None if none has."""
        if (cells := captures.tensors.get(self.column)) is not None:
            if isinstance(cells, AlikeCells):
                return None
            found = np.array([cell is None for cell in cells], bool)
        elif self.in_size:
            chunks = captures.records[self.column].chunks
            found = np.concatenate([np.empty(0, bool), *(~(camera_sizes(each) > 0).all(axis=1) for each in chunks)])
        elif (values := captures.records[self.column]).null_count:
            found = np.asarray(values.is_null())
        else:
            return None
        return found if found.any() else None


def camera_sizes(cameras: pa.StructArray) -> Array:
    """(width, height) for each, with NaN where it is not stated."""
    return np.stack([numbers(cameras, side) for side in ("width", "height")], 1).astype(float)
