"""Made-up predictions, and pycocotools' figures for them."""

import contextlib
import io
import json
import warnings

import numpy as np

CLASSES = "ball", "cone", "crate"


def boxed_rows(rng, scenes=40, steps=1, objects=8, metrics=None):
    """Rows for gtpipe.write with boxes that do not overlap, their visibility, and each scene's randomizer values."""
    for scene in range(scenes):
        values = metrics(rng) if metrics else {}
        labels, shares = rng.choice(CLASSES, objects), rng.uniform(0.02, 1, objects)
        for step in range(steps):
            sides = rng.uniform(8, 110, (objects, 2))
            boxes = [
                {"instance_id": at + 1, "label": str(labels[at]), "x": 120.0 * (at % 16), "y": 120.0 * (at // 16)}
                | {"width": sides[at, 0], "height": sides[at, 1]}
                for at in range(objects)
            ]
            yield {
                "run": "made up",
                "sequence": scene,
                "step": step,
                "camera": {"width": 1920, "height": 1920},
                "boxes2d": boxes,
                "occlusion": [{"instance_id": at + 1, "percent_visible": shares[at]} for at in range(objects)],
                "metrics": values,
            }


def exact_results(dataset, is_found=lambda row, box: True):
    """COCO results that repeat the boxes which are found. `box` also has the object's `percent_visible`."""
    numbers = {name: at for at, name in enumerate(dataset.labels("boxes2d").values(), 1)}
    results = []
    for at, row in enumerate(dataset.table().to_pylist()):
        shares = {each["instance_id"]: each for each in row.get("occlusion") or ()}
        results += [
            {"image_id": at + 1, "category_id": numbers[box["label"]], "score": 0.9}
            | {"bbox": [box["x"], box["y"], box["width"], box["height"]]}
            for box in row["boxes2d"]
            if is_found(row, box | shares.get(box["instance_id"], {}))
        ]
    return results


def noisy_results(document, rng, task="boxes"):
    """Results for a COCO file's objects: some missed, moved, repeated or of a wrong class, with scores that tie."""
    from pycocotools import mask

    images, categories = {each["id"]: each for each in document["images"]}, document["categories"]
    results = []
    for each in document["annotations"]:
        height, width = images[each["image_id"]]["height"], images[each["image_id"]]["width"]
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            category = each["category_id"] if rng.random() < 0.85 else int(rng.choice([c["id"] for c in categories]))
            result = {"image_id": each["image_id"], "category_id": category, "score": round(rng.random(), 2)}
            spread = np.tile(each["bbox"][2:], 2) * rng.choice([0.02, 0.1, 0.3])
            if task == "boxes":
                result["bbox"] = np.abs(each["bbox"] + rng.normal(0, spread)).tolist()
            elif task == "masks":
                shape = each["segmentation"]
                with warnings.catch_warnings(action="ignore"):
                    pixels = mask.decode(
                        shape if "counts" in shape else mask.merge(mask.frPyObjects(shape, height, width))
                    )
                moved = np.roll(pixels, rng.integers(-2, 3, 2), (0, 1))
                result["segmentation"] = mask.encode(np.asfortranarray(moved))
                result["segmentation"]["counts"] = result["segmentation"]["counts"].decode()
            else:
                points = np.reshape(each["keypoints"], (-1, 3)).astype(float)
                points[:, :2] += rng.normal(0, spread[0] / 2, (len(points), 2))
                result["keypoints"] = points.ravel().tolist()
            results.append(result)
    return results


def by_pycocotools(document, results, task="boxes", **parameters):
    """The figures of `Evaluation.summary` without a limit on detections, and the evaluator."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        truth = COCO()
        truth.dataset = json.loads(json.dumps({"info": {}} | document))
        truth.createIndex()
        kind = {"boxes": "bbox", "masks": "segm", "keypoints": "keypoints"}[task]
        scorer = COCOeval(truth, truth.loadRes(json.loads(json.dumps(results))), kind)
        vars(scorer.params).update({"maxDets": [10**6]} | parameters)
        scorer.evaluate()
        scorer.accumulate()

    def mean(values):
        return values[values > -1].mean() if (values > -1).any() else None

    precision, areas = scorer.eval["precision"][..., 0], scorer.params.areaRngLbl
    figures = {"ap": mean(precision[..., 0]), "ap50": mean(precision[0, ..., 0]), "ap75": mean(precision[5, ..., 0])}
    figures |= {f"ap_{name}": mean(precision[..., at]) for at, name in enumerate(areas) if at}
    return figures | {"ar": mean(scorer.eval["recall"][:, :, 0, 0])}, scorer


def coco_of(dataset):
    """The boxes of a dataset as a COCO document, without gtpipe's exporter."""
    annotations = [
        {"id": at, "area": each["bbox"][2] * each["bbox"][3], "iscrowd": 0} | each
        for at, each in enumerate(exact_results(dataset), 1)
    ]
    categories = [{"id": at, "name": name} for at, name in enumerate(dataset.labels("boxes2d").values(), 1)]
    images = [{"id": at + 1, "width": 1920, "height": 1920} for at in range(len(dataset))]
    return {"images": images, "annotations": annotations, "categories": categories}
