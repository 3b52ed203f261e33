"""Choosing the columns of a source that an export format or a training target is made from."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.labels.classes import JoinedClasses, covered_classes, own_classes
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.image_values import is_colorized
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, LabelTable, Schema, match_name, only

_PLANE = kinds.HEIGHT, kinds.WIDTH


class ColumnChooser:
    """Hands out columns by kind, all of one camera, and never guesses between two.

    A column that is out of date, or an image that shows labels, is handed out only if the user picked it.

    Args:
        picks: the names that the user typed.
        consumer: what the columns are for, as the subject of an error message.
        as_read: whether a tensor column counts only in the form that readers give its kind.
        is_sound: false for a column that the pipeline's steps have left wrong, so that reading it would fail.
    """

    def __init__(
        self,
        schema: Schema,
        picks: Sequence[str],
        consumer: str,
        *,
        as_read: bool = True,
        provenance: Provenance = (),
        is_sound: Callable[[str], bool] | None = None,
    ) -> None:
        self._schema, self._consumer, self._as_read, self._is_sound = schema, consumer, as_read, is_sound
        self._picked = [self._find(typed) for typed in picks]
        self.provenance = provenance
        self.used: set[str] = set()
        """The columns that the result is made from."""
        self.consulted: set[str] = set()
        """Those that are read only to check the others."""
        self.lacking = {run: set(names) for run, names in _of_merged_runs(provenance, "lacks", str).items()}
        """For each run of a merge, the columns that only other runs have."""
        self.places = _of_merged_runs(provenance, "source", int)
        """For each run of a merge, what sorts it into the order in which the sources were given."""
        self._lacking_classes = _of_merged_runs(provenance, "lacks_classes", str)
        cameras = {each.name if each.kind == kinds.CAMERA else each.camera or "" for each in self._picked} - {""}
        if len(cameras) > 1:
            raise ArgumentError(f"'pick' has columns of {' and '.join(sorted(cameras))}. Choose those of one camera.")
        self._camera = next(iter(cameras), None)

    def candidates(self, kind: Kind) -> list[Column]:
        """The picked columns of a kind, or else all that are up to date."""
        fitting = self._fitting(kind)
        picked = list(filter(self.is_picked, fitting))
        return picked or [column for column in links.up_to_date(fitting) if not is_colorized(column)]

    def one(self, kind: Kind) -> Column | None:
        """Use the picked column of a kind, or the only one."""
        column = self._only(self.candidates(kind))
        return column and self.use(column.name)

    def latest(self, kind: Kind) -> Column | None:
        """As `one`, but a column that a step made for the purpose comes before the renderer's own."""
        found = self.candidates(kind)
        column = self._only([each for each in found if each.derived_from] or found)
        return column and self.use(column.name)

    def together(self, kind: Kind) -> list[Column]:
        """The columns of labelers that share the classes among them. Raises for two that have the same classes."""
        found = self.candidates(kind)
        if not all(map(self.is_picked, found)):
            for one, other in itertools.combinations(found, 2):
                if self._exclude_each_other(one, other):
                    self._only(found)
        return found

    def preferred(self, *wanted: Kind) -> Sequence[Kind]:
        """Of kinds that can stand in for each other, those that the user picked a column of; or else all."""
        return [kind for kind in wanted if self.has_pick(kind)] or wanted

    def best(self, *wanted: Kind) -> Column | None:
        """Use the column of the first preferred kind that has one."""
        return next(filter(None, map(self.one, self.preferred(*wanted))), None)

    def beside_image(self, kind: Kind) -> list[Column]:
        """The candidates that are sure to describe the image. It never raises, so it suits optional labels."""
        is_single = len(self._schema.of_kind(kind)) == 1
        return [each for each in self.candidates(kind) if is_single or self.is_picked(each) or self._has_one_view(each)]

    def consult(self, kind: Kind) -> list[Column]:
        """The columns of a kind that other labels can be checked against."""
        found = list(filter(self.is_sound, self.beside_image(kind)))
        self.consulted.update(column.name for column in found)
        return found

    def superseded(self, *wanted: Kind) -> list[tuple[Column, list[Column]]]:
        """The superseded columns, each with its successors. In a capture that lacks those, they are up to date."""
        pairs = []
        for kind in self.preferred(*wanted):
            for column in self._fitting(kind):
                if successors := links.successors(column, self._schema.values()):
                    pairs.append((column, successors))
                    self.consulted.update(each.name for each in (column, *successors))
        return pairs

    def camera_of(self, column: Column) -> Column | None:
        """Use the camera that a column belongs to."""
        if not column.camera and (self.has_pick(kinds.CAMERA) or len(self.candidates(kinds.CAMERA)) > 1):
            return self.one(kinds.CAMERA)
        camera = links.camera_of(column, self._schema.values())
        return camera and self.use(camera.name)

    def classes_in(self, run: str | None, columns: Iterable[Column]) -> set[str]:
        """The classes that a run labels in these columns. A merged column's table also has the other runs'."""
        lacks, others = self.lacking.get(run or "", ()), self._lacking_classes.get(run or "", ())
        held = (column for column in columns if column.name not in lacks)
        return {name for each in held for name in covered_classes(each) if f"{each.name}:{name}" not in others}

    def is_sound(self, column: Column) -> bool:
        return not self._is_sound or self._is_sound(column.name)

    def is_picked(self, column: Column) -> bool:
        return column in self._picked

    def has_pick(self, kind: Kind) -> bool:
        return any(column.kind == kind for column in self._picked)

    def use(self, name: str | None) -> Column | None:
        """Note that a column is used, if there is one of that name. Later choices keep to its camera."""
        if name is None or name not in self._schema:
            return None
        self.used.add(name)
        self._camera = self._camera or self._schema[name].camera or None
        return self._schema[name]

    def use_all(self, columns: Sequence[Column]) -> Sequence[Column]:
        for column in columns:
            self.use(column.name)
        return columns

    def lack(self, what: str) -> ArgumentError:
        """The error for a source that does not have `what`."""
        held = ", ".join(name for name, column in self._schema.items() if column.kind not in kinds.KEYS) or "none"
        return ArgumentError(
            f"{self._consumer} needs {what}, but the columns are: {held}. Check the run's labelers, and 'keep'."
        )

    def refuse_stale(self, *wanted: Kind) -> None:
        """Raise if a column of these kinds was passed over for being out of date. Call it when none was found."""
        stale = [column for kind in wanted for column in self._fitting(kind) if column.superseded_by]
        if stale:
            raise ArgumentError(
                f"{self._consumer} would take '{stale[0].name}', which is out of date since a step changed "
                f"'{stale[0].superseded_by}'. Make it again after that step, leave it out with 'keep', "
                f"or take it as it is with `pick={stale[0].name!r}`."
            )

    def check_picks_are_used(self) -> None:
        for column in self._picked:
            if column.name not in self.used | self.consulted:
                raise ArgumentError(f"'pick': {self._consumer} has no use for '{column.name}'. Leave it out.")

    def _find(self, typed: str) -> Column:
        if (name := match_name(typed, self._schema)) is None:
            raise ArgumentError(f"'pick': there is no column '{typed}'. {suggest(typed, self._schema)}")
        return self._schema[name]

    def _only(self, columns: Sequence[Column]) -> Column | None:
        return only(columns, f"{self._consumer} takes one of them, so choose with `pick=` among them.")

    def _fitting(self, kind: Kind) -> list[Column]:
        columns = [each for each in self._schema.of_kind(kind) if not self._as_read or _has_usual_form(each)]
        return [each for each in columns if not (self._camera and each.camera) or each.camera == self._camera]

    def _has_one_view(self, column: Column) -> bool:
        """Whether there is no other image or camera that the column could belong to."""
        if column.camera:
            return column.camera == self._camera
        images = [each for each in self._schema.of_kind(kinds.RGB) if not each.derived_from]
        return len(images) <= 1 and len(self._schema.of_kind(kinds.CAMERA)) <= 1

    def _exclude_each_other(self, one: Column, other: Column) -> bool:
        if self.lacking and all(lacks & {one.name, other.name} for lacks in self.lacking.values()):
            return False  # no run has both
        return own_classes(one) == own_classes(other) or not (self._has_one_view(one) and self._has_one_view(other))


class RunLabelers:
    """The label columns that each run of a source takes its objects from.

    `choices` are in the order of preference. Each run takes the first that it has, as it would if it were alone.
    With `first_needs`, a run that has none of those columns takes the first choice last.
    """

    def __init__(
        self, chooser: ColumnChooser, choices: Sequence[Sequence[Column]], first_needs: Sequence[Column] | None = None
    ) -> None:
        def choose(lacks: Collection[str]) -> Sequence[Column]:
            order = choices
            if first_needs is not None and all(column.name in lacks for column in first_needs):
                order = [*choices[1:], choices[0]]
            held = list(filter(None, ([each for each in choice if each.name not in lacks] for choice in order)))
            with_classes = [choice for choice in held if own_classes(*choice)]
            return next(iter(with_classes or held), [])

        self._usual = choose(())
        self._of_run = {run: choose(lacks) for run, lacks in chooser.lacking.items()}
        places = {column.name: [math.inf] for column in self._usual}
        for run, own in self._of_run.items():
            places |= {each.name: min(chooser.places[run], places.get(each.name, [math.inf])) for each in own}
        taken = [column for choice in choices for column in choice if column.name in places]
        self._chooser, self.columns = chooser, chooser.use_all(sorted(taken, key=lambda column: places[column.name]))
        """Those that some run takes, in the order of the sources."""
        self.differ = any(own != self._usual for own in self._of_run.values())
        """Whether some runs take other columns than others."""

    def of(self, run: str | None) -> Sequence[Column]:
        """The columns of a run. They are of one kind, and a single capture may lack them."""
        return self._of_run.get(run or "", self._usual)

    def classes(self, first: int, *others: Column, background: bool = False) -> JoinedClasses:
        """The classes of the columns and then of `others`, numbered from `first`."""
        chooser, columns, lead = self._chooser, [*self.columns, *others], self.columns[0]
        if lead.kind == kinds.SEMANTIC and lead.label_table in (LabelTable.DECLARED, LabelTable.SEEN):
            # A mask cannot hold the id 0, so that class comes late in its table. A list of objects has the order.
            lacks = chooser.lacking.get(min(chooser.places, key=chooser.places.__getitem__, default=""), ())
            lists = (each for kind in (kinds.BOXES2D, kinds.INSTANCES) for each in chooser.beside_image(kind))
            lists = (each for each in lists if each.name not in lacks and each.label_table is lead.label_table)
            columns = [each for each in lists if 0 in each.labels and own_classes(each) <= own_classes(lead)] + columns
        return JoinedClasses(columns, first, background=background)


def _of_merged_runs(provenance: Provenance, field: str, item_type: type) -> dict[str, list[Any]]:
    """For each run of a merge, the items of a field of its records. Those of the last merge come first."""
    found: dict[str, list[Any]] = {}
    for record in reversed(provenance):
        for run, fit in merged.items() if type(merged := record.get("merged")) is dict else ():
            items = fit.get(field) if type(fit) is dict else None
            items = items if type(items) is list else [items]
            found.setdefault(run, []).extend(each for each in items if type(each) is item_type)
    return found


def _has_usual_form(column: Column) -> bool:
    """Whether a column is laid out as readers give it. Steps can turn an image into floats, or put channels first."""
    if column.kind in (kinds.RGB, kinds.IMAGE):
        is_image = column.dims == (*_PLANE, kinds.CHANNEL) and column.shape[2] in (3, None)
        return is_image and column.element_type is ElementType.BYTE
    usual_dims = (*_PLANE, kinds.CHANNEL) if column.kind.channels else _PLANE
    return not column.is_tensor or column.dims == usual_dims
