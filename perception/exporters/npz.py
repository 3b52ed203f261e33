"""`--to npz`: one NumPy archive a capture, which `numpy.load` reads without pickle."""

import io
import json
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records
from gtpipe.perception.exporters.common.file_names import CaptureNames
from gtpipe.perception.model import kinds
from gtpipe.perception.readers.tensors.files import DESCRIPTION, is_json_in_npz, member_of
from gtpipe.perception.store.manifest import column_to_json

# Higher levels take several times as long, for a few percent.
_LEVEL = 1


class Npz(Exporter):
    """Tensors and single values are arrays, records are JSON strings, and a null is left out."""

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self._provenance, self._names = export.provenance, CaptureNames(export.provenance)

    def export(self, capture: Mapping[str, Any]) -> Piece:
        content, names = io.BytesIO(), []
        with zipfile.ZipFile(content, "w") as archive:
            for name, value in capture.items():
                column = self.schema[name]
                if value is None or (column.provisional and (np.asarray(value) == OPAQUE).all()):
                    continue
                is_json = not column.is_tensor and is_json_in_npz(column)
                array = io.BytesIO()
                np.save(array, np.asarray(json.dumps(value) if is_json else value), allow_pickle=False)
                member = zipfile.ZipInfo(f"{member_of(name)}.npy")
                archive.writestr(member, array.getbuffer(), zipfile.ZIP_DEFLATED, _LEVEL)
                names.append(name)
        stem = self._names.of({key.name: capture[key.name] for key in self.schema.of_kind(*kinds.KEYS)})
        return Piece({f"{stem}.npz": content.getvalue()}, [name for name in names if self.schema[name].provisional])

    def finish(self, records: Records) -> Iterable[File]:
        self.schema = self.schema.confirmed({name for confirmed, _ in records() for name in confirmed})
        description = {"columns": list(map(column_to_json, self.schema.values())), "provenance": self._provenance}
        yield DESCRIPTION, [json.dumps(description, indent=1).encode()]
