"""Images of the frame that custom labelers write. They have to move when the frame's pixels do."""

import contextlib

from gtpipe.perception.codecs.decoders import Size, header_size, png_size
from gtpipe.perception.io.json_fields import JsonObject, Node
from gtpipe.perception.io.source_files import Damage, path_inside, printable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import CUSTOM_PREFIX, is_custom_name
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.solo.frames import CameraCapture, Frame, stated_size
from gtpipe.perception.views.side_files import naming_files

_RGBA = 4
# Where a PNG's header has its bit depth and colour type, and what they are for RGBA bytes.
_PNG_FORM, _PNG_RGBA = slice(24, 26), b"\x08\x06"


def image_column(record_id: str, height: int | None, width: int | None) -> Column:
    """Return the column of a custom labeler's images. It is a map, since nothing says that it may be interpolated."""
    dims = kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL
    return Column(CUSTOM_PREFIX + record_id, kinds.MAP, ElementType.BYTE, (height, width, _RGBA), dims)


def is_custom_image(column: Column) -> bool:
    """Whether a column is a custom labeler's image, still in the form in which it was read."""
    usual = image_column("", None, None)
    has_form = (column.kind, column.element_type, column.dims) == (usual.kind, usual.element_type, usual.dims)
    return is_custom_name(column.name) and has_form and column.shape[-1] == _RGBA


def images_with_columns(frame: Frame, camera: CameraCapture) -> dict[str, Node]:
    """Return by id the custom annotations that name an RGBA PNG of their camera's size, as Unity's encoder writes."""
    found: dict[str, Node] = {}
    for annotation in camera.custom_annotations:
        record_id, filename = annotation.fields.get("id"), annotation.fields.get("filename")
        if type(record_id) is not str or type(filename) is not str or record_id != printable(record_id):
            continue
        name, size = path_inside(frame.folder, filename), frame.image_size(camera.node)
        if filename and size and frame.has_file(name):
            with frame.locate(name).open("rb") as file:
                is_rgba = file.read(_PNG_FORM.stop)[_PNG_FORM] == _PNG_RGBA
            if is_rgba and png_size(frame.locate(name)) == size:
                found.setdefault(record_id, annotation)
    return found


def images_left_in_files(frame: Frame, camera: CameraCapture, with_columns: dict[str, Node]) -> set[str]:
    """Return the ids of a camera's other custom records that name an image in the frame's proportions."""
    own_files = [each.fields for each in with_columns.values()]
    naming = [(each, held) for each in camera.custom_annotations for held in naming_files(each.fields)]
    for metric in frame.metrics:
        filename = metric.fields.get("filename")
        if metric.fields.get("sensorId") == camera.sensor and filename and type(filename) is str:
            naming.append((metric, metric.fields))
    return {
        printable(str(record.fields.get("id")))
        for record, held in naming
        if not any(held is each for each in own_files)
        and _covers(_size_of_file(frame, held), frame.image_size(camera.node))
    }


def _size_of_file(frame: Frame, record: JsonObject) -> Size | None:
    """Return the size in a file's header, or else as stated, since a raw image has no header. None for no image."""
    if frame.has_file(name := path_inside(frame.folder, record["filename"])):
        with contextlib.suppress(Damage):
            return header_size(frame.locate(name))
        with contextlib.suppress(Damage):
            return stated_size(Node(record))
    return None


def _covers(size: Size | None, frame_size: Size | None) -> bool:
    """Whether an image is the frame at some scale, give or take a pixel of rounding."""
    if size is None or frame_size is None:
        return False
    return abs(size[0] * frame_size[1] - size[1] * frame_size[0]) < max(frame_size)
