"""Which of a source's columns a format is made from."""

from collections.abc import Mapping, Sequence
from typing import Any

from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.image_values import is_colorized
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column, Schema

_PLANE = kinds.HEIGHT, kinds.WIDTH


class Columns:
    """Hands out columns by kind, all of one camera, and never guesses between two.

    A column that is out of date, or a picture that shows labels, is handed out only if it was picked.
    """

    def __init__(
        self,
        schema: Schema,
        picks: Sequence[str],
        format: str,
        *,
        as_read: bool = True,
        provenance: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """With `as_read`, a tensor column counts only in the form that readers give its kind."""
        self._schema, self._format, self._as_read = schema, format, as_read
        self._picked = [self._named(typed) for typed in picks]
        self.used: set[str] = set()
        self.consulted: set[str] = set()
        """Those that are read only to check the others."""
        self.lacking = _lacking(provenance)
        """For each run of a merge, the columns that only other runs have."""
        cameras = {each.name if each.kind == kinds.CAMERA else each.camera or "" for each in self._picked} - {""}
        if len(cameras) > 1:
            raise ArgumentError(f"'pick' has columns of {' and '.join(sorted(cameras))}. Choose those of one camera.")
        self._camera = next(iter(cameras), None)

    def one(self, kind: Kind) -> Column | None:
        """The picked column of that kind, or the only one."""
        candidates = self.candidates(kind)
        if len(candidates) > 1:
            raise self._choice(candidates)
        return self.use(candidates[0].name) if candidates else None

    def together(self, kind: Kind) -> list[Column]:
        """The columns of labelers that share the classes among them. Two for the same classes are a choice."""
        found = self.candidates(kind)
        pairs = [(one, other) for at, one in enumerate(found) for other in found[:at]]
        if not all(map(self.is_picked, found)) and any(self._exclude_each_other(*pair) for pair in pairs):
            raise self._choice(found)
        return found

    def preferred(self, *wanted: Kind) -> Sequence[Kind]:
        """Of kinds that can stand in for each other, those that the user picked a column of; or else all."""
        return [kind for kind in wanted if self.has_pick(kind)] or wanted

    def best(self, *wanted: Kind) -> Column | None:
        """The column of the first preferred kind that has one."""
        return next(filter(None, map(self.one, self.preferred(*wanted))), None)

    def each(self, *wanted: Kind) -> list[Column]:
        """A column of each preferred kind, for a capture to take the first that it has."""
        return list(filter(None, map(self.one, self.preferred(*wanted))))

    def candidates(self, kind: Kind) -> list[Column]:
        fitting = self._fitting(kind)
        picked = list(filter(self.is_picked, fitting))
        return picked or [column for column in links.up_to_date(fitting) if not is_colorized(column)]

    def beside_image(self, kind: Kind) -> list[Column]:
        """The candidates that are sure to describe the picture, for what a format can do without."""
        return [
            column
            for column in self.candidates(kind)
            if self.is_picked(column) or self._has_one_view(column) or len(self._schema.of_kind(kind)) == 1
        ]

    def spares(self, *wanted: Kind) -> list[tuple[Column, list[Column]]]:
        """Superseded columns, each with its successors. In a capture that lacks those, they are up to date."""
        pairs = [
            (column, later)
            for kind in self.preferred(*wanted)
            for column in self._fitting(kind)
            if (later := links.successors(column, self._schema.values()))
        ]
        self.consulted.update(each.name for column, later in pairs for each in (column, *later))
        return pairs

    def camera_of(self, column: Column) -> Column | None:
        if not column.camera and (self.has_pick(kinds.CAMERA) or len(self.candidates(kinds.CAMERA)) > 1):
            return self.one(kinds.CAMERA)
        camera = links.camera_of(column, self._schema.values())
        return camera and self.use(camera.name)

    def objects_of(self, mask: Column | None) -> Column | None:
        """The list that says which objects an instance mask shows."""
        return mask and self.use(mask.objects)

    def are_rivals(self, kind: Kind) -> bool:
        return len(self._schema.of_kind(kind)) > 1

    def is_picked(self, column: Column) -> bool:
        return column in self._picked

    def has_pick(self, kind: Kind) -> bool:
        return any(column.kind == kind for column in self._picked)

    def use(self, name: str | None) -> Column | None:
        if name is None or name not in self._schema:
            return None
        self.used.add(name)
        self._camera = self._camera or self._schema[name].camera or None
        return self._schema[name]

    def use_all(self, columns: Sequence[Column]) -> Sequence[Column]:
        for column in columns:
            self.use(column.name)
        return columns

    def consult(self, kind: Kind) -> list[Column]:
        found = self.beside_image(kind)
        self.consulted.update(column.name for column in found)
        return found

    def lack(self, what: str) -> ArgumentError:
        held = ", ".join(name for name, column in self._schema.items() if column.kind not in kinds.KEYS) or "none"
        return ArgumentError(
            f"{self._format} needs {what}, but the columns are: {held}. Check the run's labelers, and 'keep'."
        )

    def refuse_stale(self, *wanted: Kind) -> None:
        """For when none of these kinds was found: raise if one was passed over for being out of date."""
        for column in (column for kind in wanted for column in self._fitting(kind)):
            if column.superseded_by:
                raise ArgumentError(
                    f"{self._format} would take '{column.name}', which is out of date since a step changed "
                    f"'{column.superseded_by}'. Make it again after that step, leave it out with 'keep', "
                    f"or take it as it is with --pick {column.name}."
                )

    def check_picks_are_used(self) -> None:
        for column in self._picked:
            if column.name not in self.used | self.consulted:
                raise ArgumentError(f"'pick': {self._format} has no use for '{column.name}'. Leave it out.")

    def _fitting(self, kind: Kind) -> list[Column]:
        return [
            column
            for column in self._schema.of_kind(kind)
            if (not self._as_read or _has_usual_form(column))
            and not (self._camera and column.camera and column.camera != self._camera)
        ]

    def _has_one_view(self, column: Column) -> bool:
        """Whether there is no other picture or camera that the column could belong to."""
        if column.camera:
            return column.camera == self._camera
        pictures = [each for each in self._schema.of_kind(kinds.RGB) if not each.derived_from]
        return len(pictures) <= 1 and len(self._schema.of_kind(kinds.CAMERA)) <= 1

    def _exclude_each_other(self, one: Column, other: Column) -> bool:
        if self.lacking and all(lacks & {one.name, other.name} for lacks in self.lacking.values()):
            return False
        return classes_of(one) == classes_of(other) or not (self._has_one_view(one) and self._has_one_view(other))

    def _choice(self, columns: Sequence[Column]) -> ArgumentError:
        names = ", ".join(column.name for column in columns)
        return ArgumentError(
            f"{self._format} takes one column of kind {columns[0].kind}. Choose with --pick among: {names}."
        )

    def _named(self, typed: str) -> Column:
        alike = (name for name in self._schema if name.casefold() == typed.strip().casefold())
        if (name := typed if typed in self._schema else next(alike, None)) is None:
            raise ArgumentError(f"'pick': there is no column '{typed}'. {suggest(typed, self._schema)}")
        return self._schema[name]


def classes_of(*columns: Column) -> set[str]:
    """The classes that these columns' labelers report, without those that only --classes added to their tables."""
    return {name for column in columns for name in own_classes(column)}


def _lacking(provenance: Sequence[Mapping[str, Any]]) -> dict[str, set[str]]:
    lacking: dict[str, set[str]] = {}
    for merged in (record.get("merged") for record in provenance):
        for run, fit in merged.items() if type(merged) is dict else ():
            lacks = fit.get("lacks") if type(fit) is dict else None
            lacking.setdefault(run, set()).update(map(str, lacks) if type(lacks) is list else ())
    return lacking


def _has_usual_form(column: Column) -> bool:
    """Steps can turn a picture into floats, or put its channels first."""
    if column.kind in (kinds.RGB, kinds.IMAGE):
        is_image = column.dims == (*_PLANE, kinds.CHANNEL) and column.shape[2] in (3, None)
        return is_image and column.element_type is ElementType.BYTE
    return not column.is_tensor or column.dims == _PLANE + (kinds.CHANNEL,) * bool(column.kind.channels)
