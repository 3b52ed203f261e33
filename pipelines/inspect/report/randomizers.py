"""The charts of the values that a run's randomizers reported."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.report.charts import Json, binned, histogram, short

# What Unity reports by itself, whatever the randomizers do.
_BOOKKEEPING = "scenario_iteration", "random_seed"
_MOST_CHARTS = 60
_MOST_BARS = 12
# Up to a colour or a quaternion, each element of a list has a chart of its own.
_MOST_ELEMENTS = 4


def randomizer_charts(values: Mapping[str, pa.ChunkedArray], classes: Iterable[str] = ()) -> Json:
    """Chart the metrics' columns, apart from the counts of these classes. Those that never vary are only listed."""
    others = set(map(_letters, [*_BOOKKEEPING, *(f"count {name}" for name in classes)]))
    varying, constant = [], []
    for name, column in values.items():
        if _letters(name) not in others and column.null_count < len(column):
            captures = f"In {len(column) - column.null_count:,} of {len(column):,} captures."
            for title, known in _series(name, column.drop_null()):
                if len(distinct := pc.unique(known)) > 1:
                    varying.append((title, captures, known))
                elif len(distinct):
                    constant.append([short(title), _text(distinct[0].as_py())])
    return {
        "charts": [_chart(*each) for each in varying[:_MOST_CHARTS]],
        "constant": constant[:_MOST_CHARTS],
        "leftOut": sum(len(each[_MOST_CHARTS:]) for each in (varying, constant)),
    }


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _series(name: str, column: pa.ChunkedArray) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """The single values in a column: its own, each element of its vectors, or all the items of its other lists."""
    if not pa.types.is_list(column.type):
        yield name, column
        return
    lengths = pc.unique(pc.list_value_length(column)).to_pylist()
    if len(lengths) == 1 and lengths[0] <= _MOST_ELEMENTS:
        yield from ((f"{name}[{at}]", pc.list_element(column, at).drop_null()) for at in range(lengths[0]))
    else:
        yield name, pc.list_flatten(column).drop_null()


def _chart(title: str, about: str, values: pa.ChunkedArray) -> Json:
    is_number, distinct = pa.types.is_integer(values.type) or pa.types.is_floating(values.type), pc.value_counts(values)
    if is_number and len(distinct) > _MOST_BARS:
        labels, counts = _ranges(values.to_numpy())
    else:
        bars = pa.Table.from_struct_array(distinct)
        bars = bars.sort_by(
            [("values", "ascending")] if is_number else [("counts", "descending"), ("values", "ascending")]
        )
        labels, counts = [_text(each) for each in bars["values"][:_MOST_BARS].to_pylist()], bars["counts"].to_pylist()
        if rest := counts[_MOST_BARS:]:
            labels, counts = [*labels, f"{len(rest):,} others"], [*counts[:_MOST_BARS], sum(rest)]
    return histogram(short(title), about, labels, [("values", counts)], trims=False)


def _ranges(values: Array) -> tuple[list[str], list[int]]:
    """Label and count ranges of a round width that cover the numbers."""
    finite = values[np.isfinite(values)].astype(float)
    low, high = float(finite.min()), float(finite.max())
    # No finer than floats of this size can tell apart.
    least = max(high / _MOST_BARS - low / _MOST_BARS, max(abs(low), abs(high)) * 1e-12, 1e-300)
    power = math.floor(math.log10(least))
    width = next(each for digit in (1, 2, 5, 10) if (each := digit * 10.0**power) >= least)
    edges = [round(step * width, -power) for step in range(math.floor(low / width) - 1, math.floor(high / width) + 3)]
    counts = binned(finite, edges).tolist()
    used = np.flatnonzero(counts)
    bars = [(f"{edges[at]:.14g} to {edges[at + 1]:.14g}", counts[at]) for at in range(used[0], used[-1] + 1)]
    if len(finite) < len(values):
        bars.append(("not finite", len(values) - len(finite)))
    return [label for label, _ in bars], [count for _, count in bars]


def _text(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else short(str(value))
