"""Small COCO, YOLO and VOC datasets, and what pycocotools makes of a COCO file."""

import contextlib
import io
import json
import warnings

import numpy as np
from PIL import Image

HEIGHT, WIDTH = 40, 60
CATEGORIES = [{"id": 1, "name": "cat"}, {"id": 5, "name": "dog"}]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def photo(path, size=(HEIGHT, WIDTH), orientation=None):
    """A JPEG or PNG of noise with a white corner, which is at the top left of its stored pixels."""
    pixels = np.random.default_rng(list(path.name.encode())).integers(0, 60, (*size, 3), np.uint8)
    pixels[:8, :16] = 255
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **({"exif": exif} if orientation else {}))
    return path


def rectangle(x, y, width, height, **fields):
    corners = [x, y, x + width, y, x + width, y + height, x, y + height]
    return {"bbox": [x, y, width, height], "segmentation": [corners], **fields}


def coco(root, objects, *, names=None, categories=CATEGORIES, file="instances.json"):
    """`objects` has a list of annotations for each image. The images are written unless `names` is given."""
    names = names or [photo(root / f"{number}.jpg").name for number in range(len(objects))]
    images = [{"id": 10 * at, "file_name": name, "width": WIDTH, "height": HEIGHT} for at, name in enumerate(names)]
    pairs = [(10 * at, each) for at, own in enumerate(objects) for each in own]
    annotations = [
        {"id": at, "image_id": id_, "category_id": 1, "iscrowd": 0} | each for at, (id_, each) in enumerate(pairs)
    ]
    return write(root / file, json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def voc_xml(objects, filename="", size=(HEIGHT, WIDTH)):
    """Each object is a name, its xmin, ymin, xmax and ymax, and perhaps more XML."""
    boxes = "".join(
        f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax>"
        f"<ymax>{bottom}</ymax></bndbox></object>"
        for name, left, top, right, bottom, *more in objects
    )
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{sides}{boxes}</annotation>"


def by_pycocotools(file):
    """For each image's file name, its objects: class, box, whether it is a crowd, and its mask or None."""
    from pycocotools.coco import COCO

    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        read = COCO(file)
        return {
            image["file_name"]: [
                (
                    read.cats[each["category_id"]]["name"],
                    each["bbox"],
                    bool(each["iscrowd"]),
                    read.annToMask(each).astype(bool) if each.get("segmentation") else None,
                )
                for each in read.imgToAnns[id_]
            ]
            for id_, image in read.imgs.items()
        }


def by_gtpipe(row):
    """The same for a row, in the order of the instance ids."""
    children = {each["instance_id"]: each["children"] for each in row.get("hierarchy") or ()}
    ids, found = row.get("instance") and row["instance"].numpy(), {}
    for column in ("boxes2d", "crowds"):
        for each in row.get(column) or ():
            own = each["instance_id"]
            mask = None if ids is None else np.isin(ids, [own, *children.get(own, ())])
            found[own] = each["label"], box_of(each), column == "crowds", mask if np.any(mask) else None
    return [found[id_] for id_ in sorted(found)]


def box_of(record):
    return [record[name] for name in ("x", "y", "width", "height")]
