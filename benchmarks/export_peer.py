"""SOLO to COCO as a practised engineer would write it with OpenCV and pycocotools.

A process for each core; pictures are copied; a colour is compared only inside its object's box; and one buffer in
pycocotools' own order serves all objects.
"""

import functools
import json
import multiprocessing.pool
import shutil
from pathlib import Path

import cv2
import numpy as np
from pycocotools import mask as coco_masks

cv2.setNumThreads(1)  # frames run in parallel instead


def export_frame(out: Path, job: tuple[int, Path]) -> tuple[dict, list[str]]:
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


def export(solo: Path, out: Path, pool: multiprocessing.pool.Pool) -> None:
    (out / "images").mkdir(parents=True)
    files = sorted(solo.glob("sequence.*/step*.frame_data.json"), key=lambda file: int(file.parent.suffix[1:]))
    definitions = json.loads((solo / "annotation_definitions.json").read_bytes())["annotationDefinitions"]
    labels = next(each["spec"] for each in definitions if "BoundingBox2D" in each["@type"])
    images, count = [], 0
    with (out / "instances.json").open("w") as document:
        document.write('{"annotations": [')
        for image, entries in pool.imap(functools.partial(export_frame, out), enumerate(files, 1), chunksize=4):
            images.append(image)
            for entry in entries:
                document.write(f'{"," if count else ""}{{"id": {(count := count + 1)}, {entry}')
        categories = [{"id": each["label_id"], "name": each["label_name"]} for each in labels]
        document.write("], " + json.dumps({"info": {}, "images": images, "categories": categories})[1:])
