"""What a reader worked around, as one warning for each kind of trouble however often it came up."""

from collections import Counter


class Warnings:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_cases: dict[str, str] = {}

    def add(self, trouble: str, case: str) -> None:
        self._counts[trouble] += 1
        self._first_cases.setdefault(trouble, case)

    def absorb(self, later: "Warnings") -> None:
        self._counts.update(later._counts)
        self._first_cases = later._first_cases | self._first_cases

    def warnings(self, run: str) -> list[str]:
        return [
            f"{run}: {trouble}: {self._first_cases[trouble]}" + (f", and {count - 1:,} more." if count > 1 else ".")
            for trouble, count in self._counts.items()
        ]
