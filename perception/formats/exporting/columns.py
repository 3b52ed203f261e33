"""Which of a source's columns a format is made from."""

from collections.abc import Sequence

from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception import kinds
from gtpipe.perception.element_type import ElementType
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column, Schema

_PLANE = kinds.HEIGHT, kinds.WIDTH


class Columns:
    """Hands out columns by kind, and never guesses between two."""

    def __init__(self, schema: Schema, picks: Sequence[str], format: str, *, as_read: bool = True) -> None:
        """With `as_read`, a tensor column counts only in the form that readers give its kind."""
        self._schema, self._format, self._as_read = schema, format, as_read
        self._picked = [self._named(typed) for typed in picks]
        self.used: set[str] = set()

    def one(self, kind: Kind) -> Column | None:
        """The picked column of that kind, or the only one."""
        candidates = self.candidates(kind)
        if len(candidates) > 1:
            names = ", ".join(column.name for column in candidates)
            raise ArgumentError(f"{self._format} takes one column of kind {kind}. Choose with --pick among: {names}.")
        return self.use(candidates[0].name) if candidates else None

    def preferred(self, *wanted: Kind) -> Sequence[Kind]:
        """Of kinds that can stand in for each other, those that the user picked a column of; or else all."""
        return [kind for kind in wanted if any(column.kind == kind for column in self._picked)] or wanted

    def best(self, *wanted: Kind) -> Column | None:
        """The column of the first preferred kind that has one."""
        return next(filter(None, map(self.one, self.preferred(*wanted))), None)

    def each(self, *wanted: Kind) -> list[Column]:
        """A column of each preferred kind, for a capture to take the first that it has."""
        return list(filter(None, map(self.one, self.preferred(*wanted))))

    def candidates(self, kind: Kind) -> list[Column]:
        fitting = [column for column in self._schema.of_kind(kind) if not self._as_read or _has_usual_form(column)]
        return [column for column in fitting if column in self._picked] or fitting

    def are_rivals(self, kind: Kind) -> bool:
        return len(self._schema.of_kind(kind)) > 1

    def use(self, name: str | None) -> Column | None:
        if name is None or name not in self._schema:
            return None
        self.used.add(name)
        return self._schema[name]

    def objects_of(self, mask: Column | None) -> Column | None:
        """The list that says which objects an instance mask shows."""
        return mask and self.use(mask.objects)

    def lack(self, what: str) -> ArgumentError:
        held = ", ".join(name for name, column in self._schema.items() if column.kind not in kinds.KEYS) or "none"
        return ArgumentError(
            f"{self._format} needs {what}, but the columns are: {held}. Check the run's labelers, and 'keep'."
        )

    def check_picks_are_used(self) -> None:
        for column in self._picked:
            if column.name not in self.used:
                raise ArgumentError(f"'pick': {self._format} has no use for '{column.name}'. Leave it out.")

    def _named(self, typed: str) -> Column:
        alike = (name for name in self._schema if name.casefold() == typed.strip().casefold())
        if (name := typed if typed in self._schema else next(alike, None)) is None:
            raise ArgumentError(f"'pick': there is no column '{typed}'. {suggest(typed, self._schema)}")
        return self._schema[name]


def _has_usual_form(column: Column) -> bool:
    """Steps can turn a picture into floats, or put its channels first."""
    if column.kind in (kinds.RGB, kinds.IMAGE):
        is_picture = column.dims == (*_PLANE, kinds.CHANNEL) and column.shape[2] in (3, None)
        return is_picture and column.element_type is ElementType.BYTE
    return not column.is_tensor or column.dims == _PLANE + (kinds.CHANNEL,) * bool(column.kind.channels)
