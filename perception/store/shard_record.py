"""What is known of a shard once it is written."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.perception.model.captures import Skipped


class ShardRecord(NamedTuple):
    """A written shard, as the journal records it and a commit takes it."""

    number: int
    rows: int
    details: Any
    """JSON that only the sink understands."""
    skipped: Sequence[Skipped] = ()
    splits: Sequence[tuple[str, int, Sequence[str]]] = ()
    """Each split's name, its rows here, and their classes."""
    counts: Mapping[str, int] = {}
    """What the steps counted, by the words of its note."""
    has_objects: bool = False
