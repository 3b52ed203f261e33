"""How a model's classes meet the truth's: by name, in any letter case."""

import functools
from collections.abc import Collection, Mapping, Sequence

from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, first_few, suggest
from gtpipe.perception.labels.class_lists import read_classes
from gtpipe.perception.model.schema import LabelTable, match_name
from gtpipe.pipelines.inspect.evaluation.options import ScoringOptions

IGNORED_CLASS = -1
_some = functools.partial(first_few, most=8)


class UnknownClassError(DataError):
    """A predicted class that nothing names, or that the truth lacks. It is no damage, and is never skipped."""


class ClassNames:
    """Turns the class numbers of predictions into names, and those into places among the truth's classes."""

    def __init__(self, options: ScoringOptions) -> None:
        self._listed = None if options.classes is None else read_classes(options.classes)
        self._renamed, self._ignores_others = _pairs(options.rename), options.other_classes == "ignore"
        self.ignored: set[str] = set()
        """The names that were predicted and that the truth lacks."""

    def listed(self, first: int) -> dict[int, str] | None:
        """The classes that the user listed, by their numbers in a format that counts from `first`."""
        if self._listed is None:
            return None
        shift = 0 if self._listed.label_table is LabelTable.EXACT else first - 1
        return {number + shift: name for name, number in self._listed.ids.items()}

    def places(
        self, numbers: Collection[int], table: Mapping[int, str], truth: Sequence[str], where: str
    ) -> dict[int, int]:
        """For each class number, its place in `truth`, or IGNORED_CLASS. `table` has the numbers' names."""
        if unnamed := sorted(set(numbers) - table.keys()):
            known = [f"{number} {name}" for number, name in sorted(table.items())]
            raise UnknownClassError(
                f"{where}: no class has the number {unnamed[0]}. They are: {_some(known) or 'none'}. "
                "Give the model's classes with `classes=`, or the export that it was trained on with `export=`."
            )
        for name, new in self._renamed.items():
            if match_name(new, truth) is None:
                raise ArgumentError(f"`rename=` gives '{name}' a class that the truth lacks. {suggest(new, truth)}")
        places, by_name = {}, {name: place for place, name in enumerate(truth)}
        for number in numbers:
            own = match_name(table[number], self._renamed)
            matched = match_name(table[number] if own is None else self._renamed[own], by_name)
            places[number] = IGNORED_CLASS if matched is None else by_name[matched]
        others = sorted({table[number] for number, place in places.items() if place == IGNORED_CLASS})
        if others and not self._ignores_others:
            are_numbers = all(map(str.isdecimal, others))
            match = "Name them with `classes=`" if are_numbers else "Match them with `rename='theirs=ours'`"
            raise UnknownClassError(
                f"{where} predicts classes that the truth lacks: {_some(others)}. The truth has: {_some(truth)}. "
                f"{match}, or leave them out with `other_classes='ignore'`."
            )
        self.ignored.update(others)
        return places

    def notes(self) -> list[str]:
        if not self.ignored:
            return []
        return [f"Predictions of classes that the truth lacks were ignored: {_some(sorted(self.ignored))}."]


def _pairs(rename: object) -> dict[str, str]:
    given = [rename] if isinstance(rename, str) else rename
    pairs: list[Sequence[object]] = [[None]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, Sequence):
        pairs = [each.split("=") if isinstance(each, str) else [each] for each in given]
    if not all(len(pair) == 2 and all(isinstance(name, str) and name.strip() for name in pair) for pair in pairs):
        raise ArgumentTypeError(f"`rename=` takes pairs of names, as in person=human, not {rename!r:.80}.")
    return {str(old).strip(): str(new).strip() for old, new in pairs}
