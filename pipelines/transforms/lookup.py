"""Looking up a value for each pixel's id, in a table that the host builds for each capture."""

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.labels.objects import owners_and_ids
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.expressions import Expression
from gtpipe.pipelines.trace.host import GROUP, Group, Host
from gtpipe.sentis.enums import DataType

_FEWEST_SLOTS = 1 << 10
_MOST_SLOTS = 1 << 24


def look_up(ids: Expression, pairs: Host, otherwise: Expression) -> Expression:
    """Give each id its value, or `otherwise`. `pairs` gives an array of object keys and one of their values.

    The table is a hash table without collisions, so no pixel has to search.
    """
    tables = Host(_tables, pairs, GROUP)
    modulus, keys, values = (
        Expression.fed(ids.flow, Host(lambda parts, at=at: parts[at], tables), shape, DataType.INT)
        for at, shape in enumerate([[], [None], [None]])
    )
    slots = ids % modulus
    return values.op("gather", slots, 0).where(keys.op("gather", slots, 0).equals(ids), otherwise)


def _tables(pairs: tuple[Array, Array], group: Group) -> tuple[Array, Array, Array]:
    distinct, first = np.unique(pairs[0], return_index=True)
    owners, ids = owners_and_ids(distinct)
    moduli = np.array(list(map(_modulus, np.split(ids, np.searchsorted(owners, np.arange(1, len(group.captures)))))))
    # Widths come in steps, so that few shapes occur. An empty slot holds an id that belongs in the next one.
    keys = np.tile(np.arange(1, 1 + (1 << int(moduli.max() - 1).bit_length()), dtype=np.int32), (len(moduli), 1))
    values = np.zeros_like(keys)
    places = owners, ids % moduli[owners]
    keys[places], values[places] = ids, pairs[1][first]
    return moduli, keys, values


def _modulus(ids: Array) -> int:
    """Find a modulus under which these ascending ids all differ."""
    modulus = max(_FEWEST_SLOTS, len(ids))
    while len(ids) and ids[-1] - ids[0] >= modulus and len(np.unique(ids % modulus)) < len(ids):
        modulus += modulus // 8 + 1
        if modulus > _MOST_SLOTS:
            raise DataError(f"Its {len(ids):,} ids are too scattered to look up. Number the objects consecutively.")
    return modulus
