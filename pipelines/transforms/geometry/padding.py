"""Telling a column's padding from pixels that merely have the same value."""

import itertools
from collections.abc import Sequence

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import PLANE, Entry, Flow, Host, Size, Symbol
from gtpipe.pipelines.transforms.geometry.pixel_rules import pixel_rule
from gtpipe.pipelines.transforms.geometry.remapper import Remapper
from gtpipe.pipelines.transforms.geometry.reprojection import Reprojection
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.sentis.ops.remaps import remap_nearest

_INSIDE = Column("inside", kinds.MAP, dims=PLANE)


def inside_frame(flow: Flow, warps: Sequence[Warp]) -> Symbol | None:
    """(H, W): after these warps, 0 in the padding and 1 elsewhere. None if they add no padding."""
    warps = list(itertools.dropwhile(lambda warp: warp.is_idle or not warp.traits.pads, warps))
    if not warps:
        return None
    # A column covers the frame whatever its size, so one pixel will do.
    chain = _start(flow.constant(np.ones((1, 1))), Size(1, 1, Host(np.ones_like, warps[0].old.values)))
    for warp in warps:
        if isinstance(warp, Reprojection):
            across, down, _, is_inside = Remapper(flow, _INSIDE, warp).map
            chain = _start(flow.symbol(chain).apply(remap_nearest, across, down, (1, 0)).where(is_inside, 0), warp.new)
        else:
            chain = pixel_rule(Resampler.nearest)(flow, chain, warp)
    return flow.symbol(chain)


def _start(values: Symbol, size: Size) -> WarpChain:
    return WarpChain(**vars(Entry.of_tensor(_INSIDE, values, size)))
