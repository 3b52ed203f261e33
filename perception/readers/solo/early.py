"""The oldest SOLO builds, which spell their keys in snake_case."""

from typing import Any

from gtpipe.perception.io.source_files import check_depth

_SPELLINGS = {
    "intrinsic": "matrix",
    "sensor_id": "sensorId",
    "annotation_id": "annotationId",
    "image_format": "imageFormat",
    "template_id": "templateId",
    "instance_id": "instanceId",
    "label_id": "labelId",
    "label_name": "labelName",
    "rgba": "color",
    "pixel_value": "pixelValue",
    "visible_pixels": "visiblePixels",
}


def respelled(frame: Any) -> Any:
    """Return an early frame with SOLO 1.0's field names, and any other frame as it is."""
    if not any(map(_is_early, _objects(frame, "captures"))):
        return frame
    check_depth(frame)
    return _respelled(frame)


def _objects(parent: Any, key: str) -> list[dict[str, Any]]:
    children = parent.get(key) if type(parent) is dict else None
    return [child for child in children if type(child) is dict] if type(children) is list else []


def _is_early(capture: dict[str, Any]) -> bool:
    if "intrinsic" in capture and "matrix" not in capture and "dimension" in capture:
        return True
    annotations = _objects(capture, "annotations")
    return bool(annotations) and all("sensor_id" in each and "sensorId" not in each for each in annotations)


def _respelled(value: Any) -> Any:
    if type(value) is list:
        return list(map(_respelled, value))
    if type(value) is not dict:
        return value
    keys = (key if (new := _SPELLINGS.get(key, key)) in value else new for key in value)
    return dict(zip(keys, map(_respelled, value.values()), strict=True))
