"""`WarpChain`: consecutive geometric steps cost as much as one.

Done naively, `resize`, `crop` and `flip` would resample each image three times, and measure the boxes on the mask
after each crop. So a geometric step does not start from the result of the one before it:

- Pixels are resampled from the start of the chain, through the product of all its matrices.
- Lists of objects are moved from their state before they were measured on the mask.

Every step still adds its resampling and measuring to the graph. But if another geometric step follows, nothing uses
those nodes, and they are never computed. Any other step that writes a column puts a plain `Entry` in its place, which
ends that column's chain.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.pipelines.trace import Entry, Flow, Host
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.views import View
from gtpipe.sentis.graph.tracing import Symbol

# The kinds that decide whether an object is still in the frame.
_EVIDENCE = kinds.INSTANCE, kinds.INSTANCES, kinds.BOXES2D, kinds.KEYPOINTS


@dataclass(frozen=True)
class WarpChain(Entry):
    """A column, with the warps that have moved it since any other step wrote it."""

    warps: tuple[Warp, ...] = ()
    start: Entry | None = None
    """The column before the warps."""
    measuring: tuple[Host, Host] | None = None
    """For objects: the lists before and after they were measured on the mask."""
    evidence: frozenset[Host | Symbol] = frozenset()
    """The masks and lists that this measuring went by."""
    departures: tuple[Host, ...] = ()
    """For an instance mask: after each crop, the keys of the objects that the lists showed to have left."""

    @classmethod
    def of(cls, flow: Flow, name: str) -> "WarpChain":
        """The chain of a column, which may have no warps yet."""
        entry = flow.entry(name)
        return entry if isinstance(entry, WarpChain) else cls(**vars(entry))

    @staticmethod
    @contextlib.contextmanager
    def extending(flow: Flow, views: Iterable[View], left: Collection[str]) -> Iterator[None]:
        """Enclose a geometric step. Chains that would give another result than separate steps start afresh."""
        # Boxes are measured only once if their masks go through the same warps.
        moving = {entry.value for name, entry in flow.entries.items() if name not in left and not entry.fault}
        for name, chain in _chains(flow).items():
            if not chain.evidence <= moving:
                flow.amend(name, measuring=None)
        for view in views:
            _keep_on_one_grid(flow, view)
        yield
        chains = _chains(flow)
        evidence = frozenset(each.value for each in chains.values() if each.warps and each.column.kind in _EVIDENCE)
        flow.entries |= {name: replace(chain, evidence=evidence) for name, chain in chains.items()}

    @staticmethod
    def end_for_pixels(flow: Flow) -> None:
        """Make the next step resample the present pixels, after a warp that no matrix can take in."""
        chains = _chains(flow).items()
        flow.entries |= {name: replace(chain, warps=(), start=None) for name, chain in chains if chain.size}

    @property
    def crops(self) -> tuple[Warp, ...]:
        """The warps that may cut off a part of the frame."""
        return tuple(warp for warp in self.warps if warp.traits.crops)

    @property
    def source(self) -> Entry:
        """The values before the warps, under the column's present name and labels."""
        start = self.start or self
        column = replace(self.column, shape=start.column.shape, element_type=start.column.element_type)
        return Entry(column, start.value, start.size)

    @property
    def unmeasured(self) -> Host:
        """The records that the next warp moves. They may still have objects that measuring would remove."""
        assert isinstance(self.value, Host)
        return self.measuring[0] if self.measuring and self.measuring[1] is self.value else self.value

    @property
    def objects(self) -> Host:
        """The `Objects` of `unmeasured`, at no cost for moving or measuring. Only ids and labels are up to date."""
        return (self.unmeasured.before if isinstance(self.unmeasured, _Moved) else self.unmeasured).as_objects

    @property
    def remaining_objects(self) -> Host:
        """As `objects`, but just those that the column has."""
        assert isinstance(self.value, Host)
        return _unmoved(self.value).as_objects

    def lazily_moved(self) -> tuple[Host, ...]:
        """The `Objects`; or, if moving them is all that is left to do, the unmoved ones and a function that does it."""
        assert isinstance(self.value, Host)
        moved = self.value.as_objects
        if not isinstance(self.value, _Moved):
            return (moved,)
        return self.value.before.as_objects, Host(
            lambda *values: functools.partial(moved.function, *values), *moved.operands
        )

    def extended(self, warp: Warp, moved: Entry) -> "WarpChain":
        """The chain after one more warp, which has made `moved` of it."""
        value = moved.value
        if isinstance(value, ObjectLists) and value is not self.unmeasured:
            value = _Moved(value, self.unmeasured)
        warps, start = (*self.warps, warp), self.start or self
        size, history = moved.size, self.size.warps if self.size else None
        if size and history is not None:
            size = replace(size, warps=(*history, warp))
        return WarpChain(moved.column, value, size, families=self.families, warps=warps, start=start)

    def measured(self, lists: Host) -> "WarpChain":
        """The chain with its lists as measured on the mask. The next warp starts from the unmeasured ones."""
        return replace(self, value=lists, measuring=(self.unmeasured, lists))


Rule = Callable[[Flow, WarpChain, Warp], Entry]
"""Gives a column after one more warp. Raises PipelineError if the column cannot follow."""


class _Moved(ObjectLists):
    """Lists after a warp. `before` has the same objects and labels, in the same order, and was not moved."""

    def __init__(self, moved: ObjectLists, earlier: Host) -> None:
        super().__init__(moved.as_objects)
        self.before: Host = earlier.before if isinstance(earlier, _Moved) else earlier


class Without(ObjectLists):
    """Lists less the objects that have the keys `gone`."""

    def __init__(self, lists: Host, gone: Host) -> None:
        super().__init__(Host(Objects.without, lists.as_objects, gone))
        self.lists, self.gone = lists, gone


def _unmoved(lists: Host) -> Host:
    if isinstance(lists, Without):
        earlier = _unmoved(lists.lists)
        return lists if earlier is lists.lists else Without(earlier, lists.gone)
    return _unmoved(lists.before) if isinstance(lists, _Moved) else lists


def _chains(flow: Flow) -> dict[str, WarpChain]:
    return {name: each for name, each in flow.entries.items() if isinstance(each, WarpChain) and not each.fault}


def _keep_on_one_grid(flow: Flow, view: View) -> None:
    """Masks and depth must sample the same pixels, so once a step has rewritten one of them, all start afresh."""
    chains = [WarpChain.of(flow, name) for name in view.names if flow.is_usable(name)]
    nearest = [chain for chain in chains if chain.size and chain.column.kind not in kinds.IMAGES]
    if len({chain.warps for chain in nearest}) > 1:
        flow.entries |= {chain.column.name: replace(chain, warps=(), start=None) for chain in nearest}
