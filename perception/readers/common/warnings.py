"""What a reader worked around, as one warning for each sort of problem however often it came up."""

from collections import Counter


class Warnings:
    """Counts the cases of each problem, and keeps the first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_cases: dict[str, str] = {}

    def add(self, problem: str, case: str) -> None:
        """Count one case of a problem."""
        self._counts[problem] += 1
        self._first_cases.setdefault(problem, case)

    def absorb(self, later: "Warnings") -> None:
        """Add the cases that came up after these."""
        self._counts.update(later._counts)
        self._first_cases = later._first_cases | self._first_cases

    def messages(self, run: str) -> list[str]:
        """Return a line for each problem."""
        return [
            f"{run}: {problem}: {self._first_cases[problem]}" + (f", and {count - 1:,} more." if count > 1 else ".")
            for problem, count in self._counts.items()
        ]
