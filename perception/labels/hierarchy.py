"""Which objects belong to which, from a cell of a `hierarchy` column."""

from collections.abc import Iterable, Mapping
from typing import Any


def descendants(hierarchy: Iterable[Mapping[str, Any]] | None) -> dict[int, list[int]]:
    """For each object that has children: those, their children, and so on. A cycle ends where it closes."""
    children: dict[int, set[Any]] = {
        each["instance_id"]: set(each["children"] or ()) - {None} for each in hierarchy or ()
    }
    found = {}
    for parent in children:
        family, waiting = {parent}, [parent]
        while waiting:
            new = children.get(waiting.pop(), set()) - family
            family |= new
            waiting += new
        found[parent] = sorted(family - {parent})
    return found
