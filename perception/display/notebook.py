"""How a dataset, a batch and a capture show themselves in a notebook."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.display.drawing import data_address, draw_capture
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import KEYS, Column, Schema

_MOST_LABELS = 8


def dataset_html(title: str, schema: Schema, some: Iterable[Mapping[str, Any]]) -> str:
    """The title of a dataset or a batch, `some` of its captures drawn, and a table of its columns."""
    rows = [(name, each.kind.name, _form(each), _labels(each)) for name, each in schema.items() if name not in KEYS]
    images = "".join(_image(schema, capture, 320) for capture in some)
    return f"<div><p>{escape(title)}</p>{images}{_table(['column', 'kind', 'tensor', 'labels'], rows)}</div>"


def capture_html(schema: Schema, capture: Mapping[str, Any]) -> str:
    """A capture drawn, and a table of its values."""
    rows = [(name, _form(each) or _value(each, capture[name])) for name, each in schema.items()]
    return f"<div>{_image(schema, capture, 960)}{_table(['column', 'value'], rows)}</div>"


def _image(schema: Schema, capture: Mapping[str, Any], side: int) -> str:
    if not any(column.dims or column.kind == kinds.CAMERA for column in schema.values()):
        return ""
    try:
        address = data_address(draw_capture(schema, capture, side), side)
    except (DataError, StorageError) as error:
        return f"<p>{escape(str(error))}</p>"
    return f'<img src="{address}" alt="A capture with its labels" style="display:inline;margin:2px;max-width:100%">'


def _form(column: Column) -> str:
    return f"{column.element_type} {column.shape}" if column.is_tensor else ""


def _labels(column: Column) -> str:
    names = list(column.labels.values())
    shown = ", ".join(names[:_MOST_LABELS])
    return f"{shown} and {len(names) - _MOST_LABELS:,} more" if len(names) > _MOST_LABELS else shown


def _value(column: Column, value: Any) -> str:
    is_list = column.kind in kinds.OBJECT_LISTS and value is not None
    return f"a list of {len(value):,}" if is_list else reprlib.repr(value)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    # The class keeps Jupyter from typesetting a label between two dollar signs.
    return f'<table class="tex2jax_ignore">{line("th", headings)}{"".join(line("td", row) for row in rows)}</table>'
