"""Choosing captures with an SQL expression, which DuckDB evaluates without access to files or the network."""

import contextlib
import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.capture_values import joined
from gtpipe.perception.model.captures import CaptureValues
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.metadata import count_names, counts, metric_values, record_columns
from gtpipe.perception.views.splits import SPLIT, has_splits
from gtpipe.perception.views.subset import Subset

if TYPE_CHECKING:
    import duckdb

_TABLE, _ROW = "captures", "gtpipe row"
_SETTINGS: dict[str, str | bool | int | float | list[str]] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "lock_configuration": True,
}
_EXAMPLE = "as in sensor = 'left' AND step < 10"
_WORD = re.compile(r"\w+")
_MOST_NAMED = 30


def where(subset: Subset, sql: str) -> Subset:
    """Keep the rows for which an expression is true, in their order."""
    return where_each([subset], sql)[0]


def matching(subsets: Sequence[Subset], sql: str | None) -> Sequence[Subset]:
    """Apply a command's `where=`, if it has one. A command has no use for an empty selection, so that raises."""
    if sql is None or not subsets:
        return subsets
    chosen = where_each(subsets, sql)
    if not any(map(len, chosen)):
        raise ArgumentError(
            f"None of the {sum(map(len, subsets)):,} captures matches `where=`. "
            "A comparison with a value that a capture lacks is never true; IS NULL finds those."
        )
    return chosen


def where_each(subsets: Sequence[Subset], sql: str) -> list[Subset]:
    """Do `where` on several subsets as on one table, so that a column need not be in all of them."""
    import duckdb  # only a query should wait for it to load

    # A copy from a web page or a chat brings other spaces along.
    text = coerce("where", sql, str).strip("\ufeff; \t\r\n\u00a0")
    with duckdb.connect(config=_SETTINGS) as connection:
        try:
            expression = _parsed(text)
            rows = _true_rows(connection, expression, subsets, text)
        except (duckdb.Error, UnicodeError) as error:
            raise ArgumentError(_explanation(text, error, subsets)) from None
    starts = np.cumsum([0, *map(len, subsets)])
    parts = np.split(rows, rows.searchsorted(starts[1:-1]))
    return [subset.take(part - start) for subset, part, start in zip(subsets, parts, starts, strict=False)]


def identifier(name: str) -> str:
    """A column's name as an expression must spell it: in quotes only if it needs them."""
    is_plain = name.isidentifier() and name.isascii() and name.lower() not in _reserved_words()
    return name if is_plain else '"{}"'.format(name.replace('"', '""'))


@functools.cache
def _reserved_words() -> frozenset[str]:
    import duckdb

    with duckdb.connect(config=_SETTINGS) as connection:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category IN ('reserved', 'type_function')"
        return frozenset(name for (name,) in connection.sql(query).fetchall())


def _parsed(text: str) -> str:
    """Return the text in brackets. Raises unless it is one expression, which cannot then reach outside them."""
    import duckdb

    depth, encoded = 0, text.encode()
    for at, kind in duckdb.tokenize(text):
        symbol = encoded[at : at + 1] if kind == duckdb.token_type.operator else b""
        depth += (symbol in (b"(", b"[", b"{")) - (symbol in (b")", b"]", b"}"))
        if depth < 0 or symbol == b";" or (symbol == b"," and not depth):
            raise duckdb.ParserException(f'It must be one expression, but has a stray "{symbol.decode()}"')
    if depth:
        raise duckdb.ParserException("A bracket is not closed")
    if "\0" in text or not text:
        raise duckdb.ParserException("It must be an expression")
    return f"({text}\n)"  # the text may end in a comment


def _true_rows(connection: "duckdb.DuckDBPyConnection", expression: str, subsets: Sequence[Subset], text: str) -> Array:
    """Evaluate the expression. Only the columns that it mentions are read, and metrics only if it needs more."""
    import duckdb

    def run(parts: Sequence[CaptureValues]) -> Array:
        columns = joined(zip(map(len, subsets), parts, strict=True))
        table = {name: column for name, column in columns.items() if column is not None}
        connection.register(_TABLE, pa.table({_ROW: np.arange(sum(map(len, subsets))), **table}))
        # Not as a WHERE clause, which refuses window functions.
        result = connection.sql(f'SELECT "{_ROW}", {expression} AS is_chosen FROM {_TABLE}')
        if (kinds := list(map(str, result.types[1:]))) != ["BOOLEAN"]:
            raise duckdb.InvalidInputException(f"It must be true or false for a capture, but is {', '.join(kinds)}")
        return np.unique(result.filter("is_chosen").project(f'"{_ROW}"').fetchnumpy()[_ROW])

    parts = [_mentioned(subset, text) for subset in subsets]
    with contextlib.suppress(duckdb.BinderException):
        return run(parts)
    words = frozenset(_WORD.findall(text.lower()))
    return run([metric_values(subset, words) | part for subset, part in zip(subsets, parts, strict=True)])


def _mentioned(subset: Subset, text: str) -> CaptureValues:
    """Read the records and the counts whose names are in the text."""
    folded = text.lower().replace('""', '"')

    def is_mentioned(name: str) -> bool:
        return name.lower() in folded and bool(re.search(rf"(?<!\w){re.escape(name.lower())}(?!\w)", folded))

    counted = {name: column for name, column in count_names(subset.schema).items() if is_mentioned(name)}
    return record_columns(subset, list(filter(is_mentioned, _record_names(subset)))) | counts(subset, counted)


def _record_names(subset: Subset) -> list[str]:
    names = [column.name for column in subset.schema.values() if not column.is_tensor]
    return [*names, SPLIT] if has_splits(subset.whole.schema) and SPLIT not in names else names


def _all_names(subsets: Sequence[Subset]) -> Iterator[str]:
    for subset in subsets:
        yield from (*_record_names(subset), *count_names(subset.schema), *metric_values(subset, frozenset()))


def _explanation(text: str, error: Exception, subsets: Sequence[Subset]) -> str:
    """Say what is wrong with an expression, and name the columns: first those that are spelt like a word of it."""
    cause = re.sub(r"^[\w ]+ Error: ", "", str(error).partition("\n")[0]).replace(" in FROM clause", "").rstrip(".!")
    names = list(dict.fromkeys(_all_names(subsets)))
    unknown = [word for word in _WORD.findall(text.lower()) if word not in names and f'"{word}"' in cause.lower()]
    near = [name for word in unknown for name in difflib.get_close_matches(word, names, 5)]
    shown = list(dict.fromkeys([*near, *names]))[:_MOST_NAMED]
    listed = ", ".join(name if name.isidentifier() else f'"{name}"' for name in shown)
    more = f", and {len(names) - len(shown):,} more, which `Dataset.metadata()` has" if len(names) > len(shown) else ""
    return (
        f"`where=` cannot use {text!r:.200}: {cause}. Give one SQL condition, with strings in straight single quotes, "
        f"{_EXAMPLE}. The columns are: {listed}{more}."
    )
