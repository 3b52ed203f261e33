"""Keypoints as trainers take them: x, y and a state for every joint of the template."""

from collections.abc import Mapping
from typing import Any

from gtpipe.perception.labels.skeletons import bones, joint_names, mirror_partners
from gtpipe.perception.model.schema import Column


class Joints:
    """Counted from 0, in the order of their indices. There are none if the column has no template."""

    def __init__(self, column: Column) -> None:
        self.column, named = column, joint_names(column)
        self.names = list(named.values())
        self._places = places = {index: place for place, index in enumerate(named)}
        self.bones = [(places[one], places[other]) for one, other in bones(column) if {one, other} <= places.keys()]
        partners = mirror_partners(column.details.get("template", {}))
        self.partners = [places[partners.get(index, index)] for index in named]

    def of(self, record: Mapping[str, Any] | None, size: tuple[float, float]) -> list[tuple[float, float, int]]:
        """Zeros for a joint that is not labelled, or is outside the picture."""
        found = [(0.0, 0.0, 0)] * len(self.names)
        for point in (record and record["points"]) or ():
            index, x, y, state = (point[name] for name in ("index", "x", "y", "state"))
            is_labelled = state in (1, 2) and index in self._places and None not in (x, y)
            if is_labelled and 0 <= x <= size[1] and 0 <= y <= size[0]:
                found[self._places[index]] = x, y, state
        return found
