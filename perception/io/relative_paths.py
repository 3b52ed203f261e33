"""Keeping local paths out of what gtpipe writes. Messages on the screen name files in full."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from gtpipe.perception.io.locations import absolute, local_path, real
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.location import Location

# Datasets that older versions wrote have skipped entries that start with a path of a source that is now unknown.
_LEADING_FOLDERS = re.compile(r"(^|(?<=written: ))(/|[A-Za-z]:\\|\\\\)[^:]*[/\\](?=[^/\\:]+[/\\][^/\\:]+(: |$))")


class RelativePaths:
    """Rewrites the paths in a message as paths from the source. With several sources, they start with its name."""

    def __init__(self, roots: Sequence[Location]) -> None:
        self._names: dict[str, str] = {}
        self._prefixes: dict[str, str] = {}
        for root, name in zip(roots, _distinct_tails(roots), strict=True):
            prefix = f"{name}/" if len(roots) > 1 else ""
            local = local_path(root)
            for place in (absolute(root), real(root), local.absolute() if local else root):
                for text in {str(place), printable(str(place))}:
                    self._names[text], self._prefixes[text] = name, prefix
                # A sequence that is opened on its own reads the definitions in the folder above it.
                if len(place.parts) > 2:
                    self._prefixes.setdefault(str(place.parent), f"{prefix}../")
        longest_first = sorted(self._prefixes, key=len, reverse=True)
        places = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._pattern = re.compile(rf"(?<![^\s'\"(])({places})([/\\]|(?=[,.:;'\")]?(?:\s|$)))")

    def __call__(self, message: str) -> str:
        def relative(match: re.Match[str]) -> str:
            place, separator = match.groups()
            return self._prefixes[place] if separator else self._names.get(place, "..")

        return printable(_LEADING_FOLDERS.sub("", self._pattern.sub(relative, message)))

    def skipped(self, entries: Iterable[Skipped]) -> list[Skipped]:
        """Rewrite the paths in skipped entries."""
        return [Skipped(self(what), self(reason)) for what, reason in entries]


def without_folders(provenance: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Copy the records, with only the name of each file that a pipeline gives by its absolute path."""
    return [{**each, "pipeline": _file_names(each["pipeline"])} if "pipeline" in each else each for each in provenance]


def _file_names(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _file_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_file_names, value))
    # A class name can look like a path: Open Images calls a person "/m/01g317".
    if isinstance(value, str) and PurePath(value).is_absolute() and os.path.lexists(value):
        return PurePath(value).name or value
    return value


def _distinct_tails(roots: Sequence[Location]) -> list[str]:
    """Return each root's name, after as many folders as it takes to tell them all apart."""
    parts = [absolute(root).parts for root in roots]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(set(parts)):
        depth += 1
    return ["/".join(each[-depth:]).lstrip("/") for each in parts]
