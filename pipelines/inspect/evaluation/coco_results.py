"""Reading COCO's results format, also as Ultralytics writes it in predictions.json."""

import codecs
import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from gtpipe.perception.io.limits import MAX_JSON_BYTES
from gtpipe.perception.io.source_files import Damage, read_bytes, read_json
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.photos.coco import edges_in
from gtpipe.pipelines.inspect.evaluation.instances import Predictions
from gtpipe.pipelines.inspect.evaluation.matching import packed
from gtpipe.pipelines.inspect.evaluation.scope import Scope

_NO_BOX = (np.nan,) * 4


class _Result(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    score: float | None = None
    bbox: tuple[float, ...] | None = None
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: tuple[float | tuple[float, ...], ...] | None = None
    # Ultralytics adds these. The last has the corners of a rotated box.
    file_name: str | None = None
    poly: msgspec.Raw = msgspec.Raw()


class _Compressed(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str


_decode = msgspec.json.Decoder(list[_Result], strict=False).decode
_decode_compressed = msgspec.json.Decoder(_Compressed).decode


def from_file(path: Location, scope: Scope) -> Predictions:
    """Read a file of results. Raises Damage."""
    try:
        results = _parsed(read_bytes(path, MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # Python's parser reads NaN and UTF-16, and says on which line a file is damaged.
        results = _parsed(msgspec.json.encode(read_json(path)))
    return _predictions(results, scope, str(path))


def from_list(results: Sequence[Mapping[str, Any]], scope: Scope) -> Predictions:
    """Read results whose values may be those of NumPy, PyTorch and pycocotools. Raises Damage."""
    try:
        content = json.dumps(results, default=_plain, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise Damage(f"it is not a list of COCO results ({error})") from None
    return _predictions(_parsed(content), scope, "'predictions'")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _parsed(content: bytes) -> list[_Result]:
    try:
        return _decode(content)
    except msgspec.ValidationError as error:
        raise Damage(f"it is not a list of COCO results, with image_id, category_id, bbox and score: {error}") from None


def _predictions(results: list[_Result], scope: Scope, place: str) -> Predictions:
    count = len(results)
    # Ultralytics' image id is the file's stem, and a number if it looks like one.
    is_ultralytics = any(isinstance(each.image_id, str) and not each.image_id.isdecimal() for each in results)
    if count and all(each.file_name for each in results):
        rows = scope.rows_of_names([str(each.file_name) for each in results], place)
    elif is_ultralytics and not scope.has_string_ids:
        rows = scope.rows_of_names([str(each.image_id) for each in results], place)
    else:
        rows = scope.rows_of_ids([each.image_id for each in results], place)
    try:
        numbers = np.fromiter((each.category_id for each in results), np.int64, count)
    except OverflowError:
        raise Damage("a category_id is out of range") from None
    if wrong := [at for at, each in enumerate(results) if each.bbox and len(each.bbox) != len(_NO_BOX)]:
        raise Damage(f"the bbox of result {wrong[0]} is not x, y, width and height")
    boxes = np.fromiter(itertools.chain.from_iterable(each.bbox or _NO_BOX for each in results), float, 4 * count)
    segmentations = [each.segmentation or each.poly for each in results]
    has_masks = _all_or_none([len(each) > len("null") for each in segmentations], "segmentation")
    has_scores = _all_or_none([each.score is not None for each in results], "score")
    keypoints = _keypoints(results) if _all_or_none([bool(each.keypoints) for each in results], "keypoints") else None
    if not (has_masks or keypoints is not None or all(each.bbox for each in results)):
        raise Damage(f"result {[bool(each.bbox) for each in results].index(False)} has no bbox")
    return Predictions(
        place,
        rows,
        numbers,
        np.array([each.score for each in results], float) if has_scores or not count else None,
        boxes.reshape(-1, 4),
        # For YOLO's labels Ultralytics counts from 1 here, and older versions from 0.
        first_class=0 if scope.truth.format == "yolo" and 0 in numbers else 1,
        named=np.unique(rows),
        masks=(lambda at, size: _mask(segmentations[at], size)) if has_masks else None,
        keypoints=keypoints,
    )


def _mask(segmentation: msgspec.Raw, size: tuple[int, int]) -> dict[str, Any]:
    """A segmentation as compressed RLE. Most are that already, and decoding them would take longer than scoring."""
    with contextlib.suppress(msgspec.DecodeError):
        if (mask := _decode_compressed(segmentation)).size == size:
            return {"size": size, "counts": mask.counts}
    return packed(edges_in(bytes(segmentation), size), size)


def _all_or_none(have: list[bool], field: str) -> bool:
    if any(have) and not all(have):
        raise Damage(f"result {have.index(True)} has '{field}', but result {have.index(False)} has none")
    return any(have)


def _keypoints(results: list[_Result]) -> Array:
    try:
        return np.array([each.keypoints for each in results], float).reshape(len(results), -1, 3)[..., :2]
    except ValueError:
        raise Damage("its keypoints are not the same number of triples of x, y and a state in each result") from None
