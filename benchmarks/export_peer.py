"""SOLO to YOLO and to COCO as a practised engineer would write them, with a process for each core.

Images are copied, and nothing is checked. For COCO, a colour is compared only inside its object's box, and one buffer
in pycocotools' own order serves all objects.
"""

import functools
import json
import multiprocessing.pool
import shutil
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
from pycocotools import mask as coco_masks

cv2.setNumThreads(1)  # frames run in parallel instead


def yolo_frame(out: Path, classes: dict[int, int], drops_alpha: bool, file: Path) -> None:
    capture = json.loads(file.read_bytes())["captures"][0]
    image, stem = file.parent / capture["filename"], file.parent.suffix[1:]
    if drops_alpha:  # imagecodecs decodes PNG fastest, and OpenCV encodes it fastest
        pixels = cv2.cvtColor(imagecodecs.png_decode(image.read_bytes()), cv2.COLOR_RGBA2BGR)
        cv2.imwrite(out / "images" / f"{stem}.png", pixels)
    else:
        shutil.copyfile(image, out / "images" / f"{stem}.png")
    width, height = capture["dimension"]
    rows = []
    for box in next(each for each in capture["annotations"] if "BoundingBox2D" in each["@type"])["values"]:
        (x, y), (across, down) = box["origin"], box["dimension"]
        centre = f"{(x + across / 2) / width:.6f} {(y + down / 2) / height:.6f}"
        rows.append(f"{classes[box['labelId']]} {centre} {across / width:.6f} {down / height:.6f}\n")
    (out / "labels" / f"{stem}.txt").write_text("".join(rows))


def to_yolo(files: list[Path], out: Path, pool: multiprocessing.pool.Pool, drops_alpha: bool = False) -> None:
    for folder in ("images", "labels"):
        (out / folder).mkdir(parents=True)
    classes = {id_: number for number, id_ in enumerate(sorted(each["label_id"] for each in _labels(files)))}
    pool.map(functools.partial(yolo_frame, out, classes, drops_alpha), files, 4 if drops_alpha else 16)


def coco_frame(out: Path, job: tuple[int, Path]) -> tuple[dict, list[str]]:
    image_id, file = job
    capture = json.loads(file.read_bytes())["captures"][0]
    annotations = {each["@type"].rpartition(".")[2]: each for each in capture["annotations"]}
    shutil.copyfile(file.parent / capture["filename"], out / "images" / f"{image_id}.png")
    masks = annotations["InstanceSegmentationAnnotation"]
    pixels = cv2.imread(file.parent / masks["filename"], cv2.IMREAD_UNCHANGED).view(np.uint32)[..., 0]
    packed = np.array([each["color"] for each in masks["instances"]], np.uint8)[:, [2, 1, 0, 3]].copy().view(np.uint32)
    colors = dict(zip((each["instanceId"] for each in masks["instances"]), packed[:, 0], strict=True))
    plane, entries = np.zeros(pixels.shape, np.uint8, order="F"), []
    for box in annotations["BoundingBox2DAnnotation"]["values"]:
        x, y, width, height = map(int, (*box["origin"], *box["dimension"]))
        window = np.s_[y : y + height, x : x + width]
        plane[window] = pixels[window] == colors[box["instanceId"]]
        runs = coco_masks.encode(plane)
        plane[window] = 0
        entry = {"image_id": image_id, "category_id": box["labelId"], "instance_id": box["instanceId"], "iscrowd": 0}
        entry |= {"bbox": [x, y, width, height], "area": int(coco_masks.area(runs))}
        entries.append(json.dumps(entry | {"segmentation": runs | {"counts": runs["counts"].decode()}})[1:])
    height, width = pixels.shape
    return {"id": image_id, "file_name": f"{image_id}.png", "width": width, "height": height}, entries


def to_coco(files: list[Path], out: Path, pool: multiprocessing.pool.Pool) -> None:
    (out / "images").mkdir(parents=True)
    images, count = [], 0
    with (out / "instances.json").open("w") as document:
        document.write('{"annotations": [')
        for image, entries in pool.imap(functools.partial(coco_frame, out), enumerate(files, 1), chunksize=4):
            images.append(image)
            for entry in entries:
                document.write(f'{"," if count else ""}{{"id": {(count := count + 1)}, {entry}')
        categories = [{"id": each["label_id"], "name": each["label_name"]} for each in _labels(files)]
        document.write("], " + json.dumps({"info": {}, "images": images, "categories": categories})[1:])


def _labels(files: list[Path]) -> list[dict]:
    definitions = json.loads((files[0].parents[1] / "annotation_definitions.json").read_bytes())
    return next(each["spec"] for each in definitions["annotationDefinitions"] if "BoundingBox2D" in each["@type"])
