"""Resampling a column of pixels through a `Reprojection`."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.labels.camera import INTRINSICS, Camera
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Symbol, fed
from gtpipe.pipelines.transforms.geometry.reprojection import CameraChange, Reprojection
from gtpipe.pipelines.transforms.geometry.resampler import grid_of, rounded_for
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.grids import stored
from gtpipe.sentis.ops.remaps import remap_bilinear, remap_nearest
from gtpipe.sentis.ops.warps import pixel_numbers

_Fields = tuple[tuple[str, Any], ...]


class SourceMap(NamedTuple):
    """Where each pixel of the new frame comes from. All are (H, W)."""

    across: Symbol
    down: Symbol
    """Shares of the old frame's width and height."""
    depth_ratio: Symbol
    """A point's depth in the old camera over its depth in the new."""
    is_inside: Symbol


class Remapper:
    """Samples a column, as it now is, at the places that all columns share."""

    def __init__(self, flow: Flow, column: Column, warp: Reprojection) -> None:
        self.flow, self.column, self.warp = flow, column, warp
        self.map = flow.once((SourceMap, warp.change), lambda: _source_map(flow, warp))
        self._axes = column.dims.index(kinds.WIDTH), column.dims.index(kinds.HEIGHT)

    def nearest(self, data_type: DataType | None = None) -> Symbol:
        """Take the source pixel under each centre, so that no id or depth is mixed across an edge."""
        x = self.flow.tensor(self.column.name, data_type)
        return x.apply(remap_nearest, self.map.across, self.map.down, self._axes)

    def bilinear(self) -> Symbol:
        """Interpolate between the four pixels around each centre. Integers are rounded."""
        x = self.flow.tensor(self.column.name, DataType.FLOAT)
        return rounded_for(self.column, x.apply(remap_bilinear, self.map.across, self.map.down, self._axes))

    def laid_out(self, plane: Symbol) -> Symbol:
        """Give an (H, W) tensor the column's order of axes, with a length of 1 for the channels."""
        dims = self.column.dims
        plane = plane.transpose([1, 0]) if self._axes[0] < self._axes[1] else plane
        return plane.apply("unsqueeze", [dims.index(kinds.CHANNEL)]) if kinds.CHANNEL in dims else plane

    def where_moved(self, new: Symbol, old: Symbol) -> Symbol:
        """`new`, but `old` in a capture whose camera stays, which rounding then cannot change."""
        return new.where(fed(self.warp.moves, [], DataType.INT), old)


def pixel_centres(flow: Flow, warp: Reprojection) -> tuple[Symbol, Symbol]:
    """The x, (1, W), and the y, (H, 1), of the new frame's pixels."""
    grid = grid_of(flow, warp.new)
    across, down = (grid.apply(pixel_numbers, side) + 0.5 for side in range(2))
    return across[None], down[:, None]


def _source_map(flow: Flow, warp: Reprojection) -> SourceMap:
    """Kernels compute it where they can: from the new pixels, or from one table of rays for all captures.

    They use only sums, products and a quotient, which every backend rounds alike.
    """
    if warp.was_distorted or (warp.is_distorted and not warp.shared):
        across, down, ratio = fed(Host(_maps_on_host, warp.change), [3, warp.new.height, warp.new.width])
    else:
        if warp.is_distorted and warp.shared:
            x, y = map(flow.constant, warp.shared.image_rays(int(warp.shared["height"]), int(warp.shared["width"])))
        else:
            x, y = pixel_centres(flow, warp)
        matrix = fed(Host(_to_old_frame, warp.change, from_pixels=not warp.is_distorted), [3, 3])
        across, down, ratio = (x * row[0] + (y * row[1] + row[2]) for row in matrix)
        across, down = across / ratio, down / ratio
    # A pixel without a ray has NaN, which fails every comparison.
    is_inside = (ratio > 0) & (across >= 0) & (across < 1) & (down >= 0) & (down < 1)
    # Every column's kernel reads these two, so one of them also says what is outside.
    across, down = across.where(is_inside, -1).apply(stored), down.where(down >= 0, 0).apply(stored)
    return SourceMap(across, down, ratio, across >= 0)


def _to_old_frame(change: CameraChange, from_pixels: bool) -> Array:
    """The homographies from the new cameras' rays, or from their pixels, to shares of the old frames."""
    matrices = Camera.of_batch(change.old).matrices(in_shares=True) @ change.rotations.mT
    return np.asarray(matrices @ np.linalg.inv(Camera.of_batch(change.new).matrices()) if from_pixels else matrices)


def _maps_on_host(change: CameraChange) -> Array:
    """(N, 3, H, W): the first three fields of a `SourceMap`."""
    old, new = (map(_without_pose, each.to_pylist()) for each in (change.old, change.new))
    return np.stack(list(map(_one_map, old, new, (tuple(each.flat) for each in change.rotations))))


def _without_pose(record: dict[str, Any]) -> _Fields:
    distortion = "distortion", tuple(record["distortion"] or ())
    return *((name, record[name]) for name in (*INTRINSICS, "projection")), distortion


@functools.lru_cache(4)
def _one_map(old_fields: _Fields, new_fields: _Fields, rotation: tuple[float, ...]) -> Array:
    old, new = Camera.of(dict(old_fields)), Camera.of(dict(new_fields))
    rays = new.unproject(*new.image_rays(int(new["height"]), int(new["width"])), np.ones(1)) @ np.reshape(
        rotation, (3, 3)
    )
    u, v, is_seen = old.project(rays)
    return np.where(is_seen, [u / old["width"], v / old["height"], rays[..., 2]], np.nan).astype(np.float32)
