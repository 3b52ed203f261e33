"""What each export format says of a frame, read without gtpipe. A format that is missing here fails the laws."""

import json
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image


@dataclass
class Exported:
    """One frame of an export."""

    key: tuple
    """The run and the sequence, as the export gives them."""
    split: str
    classes: list
    """For each object, its class's number counted from 0, or its name where the format has no numbers."""
    image: np.ndarray | None = None
    boxes: list | None = None
    """Left, top, right and bottom, in pixels."""
    depths: np.ndarray | None = None
    """Metres along the optical axis, of the pixels that show a surface."""
    instance_ids: list | None = None


def _json(file):
    return json.loads(file.read_text())


def _pixels(file):
    return np.asarray(Image.open(file))


def _numbers_in(mask):
    """The scenes have one object of each class, so a class mask counts them."""
    return [int(value) - 1 for value in np.unique(mask) if value not in (0, 255, -1)]


def _corners(x, y, width, height):
    return x, y, x + width, y + height


def _metres(file):
    return (levels := _pixels(file))[levels > 0] / 1000 if file.exists() else None


def _coco(folder, entry, image):
    annotations = _json(folder / "annotations" / f"instances_{entry['split']}.json")["annotations"]
    return _coco_objects([each for each in annotations if each["image_id"] == entry["id"]])


def _panoptic(folder, entry, image):
    annotations = _json(folder / "annotations" / f"panoptic_{entry['split']}.json")["annotations"]
    return _coco_objects(next(each for each in annotations if each["image_id"] == entry["id"])["segments_info"])


def _coco_objects(objects):
    return {
        "classes": [each["category_id"] - 1 for each in objects],
        "boxes": [_corners(*each["bbox"]) for each in objects],
    }


def _yolo_lines(folder, entry):
    file = (folder / entry["file"].replace("images/", "labels/", 1)).with_suffix(".txt")
    return [[float(word) for word in line.split()] for line in file.read_text().splitlines()]


def _yolo(folder, entry, image):
    lines, size = _yolo_lines(folder, entry), image.shape[1::-1] * 2
    boxes = [np.multiply(_corners(x - w / 2, y - h / 2, w, h), size) for _, x, y, w, h, *_ in lines]
    return {"classes": [int(line[0]) for line in lines], "boxes": boxes}


def _yolo_polygons(folder, entry, image):
    lines = _yolo_lines(folder, entry)
    polygons = [np.reshape(line[1:], (-1, 2)) * image.shape[1::-1] for line in lines]
    return {"classes": [int(line[0]) for line in lines], "boxes": [(*p.min(0), *p.max(0)) for p in polygons]}


def _yolo_obb(folder, entry, image):
    return {"classes": [int(line[0]) for line in _yolo_lines(folder, entry)]}


def _voc(folder, entry, image):
    objects = ElementTree.parse(folder / "Annotations" / f"{Path(entry['file']).stem}.xml").findall("object")
    boxes = [[float(each.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")] for each in objects]
    return {
        "classes": [each.findtext("name") for each in objects],
        "boxes": [np.subtract(b, (1, 1, 0, 0)) for b in boxes],
    }


def _kitti(folder, entry, image):
    file = folder / Path(entry["file"]).parts[0] / "label_2" / f"{Path(entry['file']).stem}.txt"
    lines = [line.split() for line in file.read_text().splitlines()]
    return {"classes": [line[0] for line in lines], "boxes": [list(map(float, line[4:8])) for line in lines]}


def _bop(folder, entry, image):
    file = folder / entry["file"]
    objects = _json(file.parents[1] / "scene_gt.json")[str(int(file.stem))]
    return {
        "classes": [each["obj_id"] - 1 for each in objects],
        "depths": _metres(file.parents[1] / "depth" / file.name),
    }


def _images(folder, entry, image):
    mask, depth = (folder / entry["file"].replace("images/", f"{kind}/", 1) for kind in ("masks", "depth"))
    return {"classes": _numbers_in(_pixels(mask)) if mask.exists() else None, "depths": _metres(depth)}


def _ply(folder, entry, image):
    header, _, body = (folder / entry["file"]).read_bytes().partition(b"end_header\n")
    types = {"float": "<f4", "uchar": "u1", "int": "<i4"}
    fields = [line.split()[1:] for line in header.decode().splitlines() if line.startswith("property")]
    points = np.frombuffer(body, [(name, types[type_]) for type_, name in fields])
    return {"classes": _numbers_in(points["label"]) if "label" in points.dtype.names else None, "depths": points["z"]}


def _mot(folder, entry, image):
    file = folder / entry["file"]
    lines = [line.split(",") for line in (file.parents[1] / "gt" / "gt_classes.txt").read_text().splitlines()]
    own = [list(map(float, line)) for line in lines if int(line[0]) == int(file.stem)]
    return {
        "classes": [int(line[7]) - 1 for line in own],
        "boxes": [_corners(x - 1, y - 1, width, height) for _, _, x, y, width, height, *_ in own],
        "instance_ids": [int(line[1]) for line in own],
    }


def _nerfstudio(folder, entry, image):
    scene = (folder / entry["file"]).parents[1]
    [frame] = [each for each in _json(scene / "transforms.json")["frames"] if entry["file"].endswith(each["file_path"])]
    assert (frame["h"], frame["w"]) == image.shape[:2]
    return {"classes": None, "depths": _metres(scene / frame.get("depth_file_path", "none"))}


def _for_a_trainer(read_labels):
    def read(folder):
        for entry in map(json.loads, (folder / "sources.jsonl").read_text().splitlines()):
            image = _pixels(folder / entry["file"]) if entry["file"].endswith(".png") else None
            labels = read_labels(folder, entry, image)
            yield Exported((entry["run"], entry["sequence"]), entry["split"], image=image, **labels)

    return read


def _split_of(folder, part):
    return "train" if part == folder else part.name


def _from_records(key, split, image, objects):
    """`objects` holds each one's id, name and box, or is None if the frame does not say."""
    if objects is None:
        return Exported(key, split, None, image)
    ids, names, boxes = ([each[field] for each in objects] for field in range(3))
    return Exported(key, split, names, image, [_corners(*box) for box in boxes], instance_ids=ids)


def _solo(folder):
    for file in sorted(folder.rglob("*.frame_data.json")):
        frame = _json(file)
        capture = frame["captures"][0]
        records = [each for each in capture["annotations"] if each["@type"].endswith("BoundingBox2DAnnotation")]
        boxes = [each for record in records for each in record.get("values", [])]
        objects = [(each["instanceId"], each["labelName"], each["origin"] + each["dimension"]) for each in boxes]
        image = file.parent / (capture.get("filename") or "none")
        image = _pixels(image) if image.exists() else None
        yield _from_records(
            (None, frame["sequence"]), _split_of(folder, file.parents[1]), image, objects if records else None
        )


def _npz(folder):
    for file in sorted(folder.rglob("*.npz")):
        with np.load(file) as arrays:
            boxes = json.loads(arrays["boxes2d"].item()) if "boxes2d" in arrays else None
            objects = boxes and [
                (each["instance_id"], each["label"], [each[side] for side in ("x", "y", "width", "height")])
                for each in boxes
            ]
            key = arrays["run"].item(), arrays["sequence"].item()
            yield _from_records(key, _split_of(folder, file.parent), arrays.get("rgb"), objects)


@dataclass(frozen=True)
class Format:
    read: object
    needs: frozenset = frozenset()
    """Columns besides the image, the 2D boxes and the masks."""
    is_lossless: bool = False
    """Whether it holds the rows as they are, nulls included, and not labels for a trainer."""
    has_classes: bool = True


FORMATS = {
    "coco": Format(_for_a_trainer(_coco)),
    "coco-panoptic": Format(_for_a_trainer(_panoptic)),
    "yolo": Format(_for_a_trainer(_yolo)),
    "yolo-pose": Format(_for_a_trainer(_yolo), frozenset({"keypoints"})),
    "yolo-seg": Format(_for_a_trainer(_yolo_polygons)),
    "yolo-obb": Format(_for_a_trainer(_yolo_obb)),
    "voc": Format(_for_a_trainer(_voc)),
    "kitti": Format(_for_a_trainer(_kitti), frozenset({"boxes3d"})),
    "bop": Format(_for_a_trainer(_bop), frozenset({"boxes3d"})),
    "images": Format(_for_a_trainer(_images)),
    "mot": Format(_for_a_trainer(_mot)),
    "nerfstudio": Format(_for_a_trainer(_nerfstudio), frozenset({"camera"}), has_classes=False),
    "ply": Format(_for_a_trainer(_ply), frozenset({"depth"})),
    "solo": Format(_solo, frozenset({"camera"}), is_lossless=True),
    "npz": Format(_npz, is_lossless=True),
}


def read_export(format, folder):
    return list(FORMATS[format].read(folder))


def formats_for(columns):
    return [name for name, format in FORMATS.items() if format.needs <= set(columns)]
