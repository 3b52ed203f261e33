"""The split of a folder in an older export, whose own files do not state it."""

from typing import Any

from gtpipe.perception.io.locations import is_file, real, storage_at
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import read_list
from gtpipe.perception.views.splits import PART_KEY


def split_of_folder(folder: Location, own_file: str) -> dict[str, Any]:
    """Return the record that names the folder's split, or an empty one if it is not a split of an export.

    It is one if the folder above has gtpipe's list of exported files, and that has the folder's `own_file`.
    """
    folder = real(folder)
    if is_file(folder / names.EXPORT_LIST) or not is_file(folder.parent / names.EXPORT_LIST):
        return {}
    listed = read_list(storage_at(folder.parent), names.EXPORT_LIST)
    return {PART_KEY: {"name": folder.name}} if f"{folder.name}/{own_file}" in listed else {}
