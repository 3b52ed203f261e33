# OLD
from gtpipe.perception.store.packed_column import PackedColumn

PackedCells = PackedColumn
