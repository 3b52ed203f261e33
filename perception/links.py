"""Which camera and which instance mask a column belongs to, and whether it is up to date."""

from collections.abc import Iterable

from gtpipe.errors import ArgumentError
from gtpipe.perception import kinds
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column


def camera_of(column: Column, columns: Iterable[Column]) -> Column | None:
    """The camera of `column`, or None if it is not among `columns`. Raises if that is ambiguous."""
    return column if column.kind == kinds.CAMERA else _linked(column, column.camera, kinds.CAMERA, columns, "cameras")


def mask_of(column: Column, columns: Iterable[Column]) -> Column | None:
    """The instance mask that paints the objects of `column`, or None. Raises if that is ambiguous."""
    columns = list(columns)
    own = next((each.name for each in columns if each.kind == kinds.INSTANCE and each.objects == column.name), None)
    return _linked(column, column.mask or own, kinds.INSTANCE, columns, "masks")


def up_to_date(columns: Iterable[Column]) -> list[Column]:
    """The columns that no later change of another has superseded."""
    return [column for column in columns if column.superseded_by is None]


def _linked(column: Column, name: str | None, kind: Kind, columns: Iterable[Column], option: str) -> Column | None:
    candidates = [each for each in columns if each.kind == kind and name in (None, each.name)]
    if len(candidates) > 1:
        raise ArgumentError(
            f"Nothing says which of {', '.join(each.name for each in candidates)} goes with '{column.name}'. "
            f"Give gtpipe.write {option}={{{column.name!r}: {candidates[0].name!r}}}."
        )
    return candidates[0] if candidates else None
