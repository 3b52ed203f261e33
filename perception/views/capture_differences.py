"""Comparing captures of two sources in ways that decode no pixels. A pair is a row of the first and of the second."""

import contextlib
import itertools
import unicodedata
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.column_names import FILE, RGB
from gtpipe.perception.views.splits import SPLIT

Pair = tuple[int, int]

_ROWS_AT_ONCE = 4096
_BOX_FIELDS = "x", "y", "width", "height"


def has_files(source: Source) -> bool:
    """Whether each row names its file, as a photo does."""
    return FILE in source.schema and source.schema[FILE].kind == kinds.TEXT


def other_files(old: Source, new: Source, pairs: Sequence[Pair]) -> Iterator[bool]:
    """Yield whether each pair's file names differ, in more than letter case and the first folders."""
    for tables in _tables(old, new, pairs, [FILE]) if has_files(old) and has_files(new) else ():
        for names in zip(*(table[FILE].to_pylist() for table in tables), strict=True):
            short, long = sorted((unicodedata.normalize("NFC", f"/{name}").casefold() for name in names), key=len)
            yield None not in names and not long.endswith(short)


def other_labels(old: Source, new: Source, pairs: Sequence[Pair]) -> list[bool]:
    """Say whether each pair's 2D boxes, their classes, or its single values differ. Ids and order do not count."""
    # Of a photo's single values, COCO's `image_id` changes when a file is numbered anew.
    wanted = new.schema.of_kind(kinds.BOXES2D, *(() if has_files(new) else kinds.SCALARS))
    names = [each.name for each in wanted if each.name in old.schema and old.schema[each.name].kind == each.kind]
    names, differs = [name for name in names if name != SPLIT], list[bool]()
    with contextlib.suppress(DataError):  # damage is reported when a row is read for its own sake
        for tables in _tables(old, new, pairs, names) if names else ():
            rows = (zip(*(_comparable(table[name]) for name in names), strict=True) for table in tables)
            differs += [one != other for one, other in zip(*rows, strict=True)]
    return differs


def same_stored_image(old: Source, new: Source, pair: Pair) -> bool:
    """Whether both have the image in the same bytes, as with a JPEG. If not, the pixels may still be equal."""
    checksums = []
    for source, row in zip((old, new), pair, strict=True):
        with contextlib.suppress(DataError):
            image = source.read([row], [RGB]).tensors.get(RGB) if RGB in source.schema else None
            if image and (tensor := image[0]) and (packed := tensor.packed_bytes()):
                checksums.append(packed.read()[1])
    return len(checksums) == 2 and checksums[0] == checksums[1]


def _tables(old: Source, new: Source, pairs: Sequence[Pair], columns: list[str]) -> Iterator[tuple[pa.Table, pa.Table]]:
    for start in range(0, len(pairs), _ROWS_AT_ONCE):
        old_rows, new_rows = zip(*pairs[start : start + _ROWS_AT_ONCE], strict=True)
        yield old.read(old_rows, columns).records, new.read(new_rows, columns).records


def _comparable(column: pa.ChunkedArray) -> list[object]:
    """Each row's value, or its sorted boxes, as text, in which NaN equals itself."""
    if column.type != kinds.BOXES2D.arrow_type:
        return list(map(repr, column.to_pylist()))
    boxes = pc.list_flatten(column)
    fields = pc.utf8_lower(pc.struct_field(boxes, "label")), *(pc.struct_field(boxes, name) for name in _BOX_FIELDS)
    texts = map(repr, zip(*(field.to_pylist() for field in fields), strict=True))
    lengths = pc.list_value_length(column).to_pylist()
    return [None if length is None else sorted(itertools.islice(texts, length)) for length in lengths]
