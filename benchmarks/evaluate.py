"""Scoring 100,000 objects: gtpipe against pycocotools and hotcoco, from files to COCO's figures.

With --pixels, it times masks, semantic masks and depth instead.
"""

import argparse
import contextlib
import functools
import json
import tempfile
import time
from pathlib import Path

import hotcoco
import numpy as np
from pycocotools import coco, cocoeval, mask

import gtpipe

WIDTH, HEIGHT, RANDOMIZERS, TARGET_SECONDS = 1024, 768, 20, 5
HIDDEN = 0.3


def make(folder: Path, captures: int, each: int, classes: int) -> None:
    """Write a dataset, the same boxes as COCO, and results that miss the hidden objects and some others."""
    rng, rows, annotations, results = np.random.default_rng(0), [], [], []
    for capture in range(captures):
        sides = rng.uniform(8, 160, (each, 2))
        boxes = np.hstack([rng.random((each, 2)) * ([WIDTH, HEIGHT] - sides), sides])
        labels, shares = rng.integers(1, classes + 1, each).tolist(), rng.random(each).tolist()
        records = [dict(zip(("x", "y", "width", "height"), box, strict=True)) for box in boxes.tolist()]
        rows.append(
            {
                "camera": {"width": WIDTH, "height": HEIGHT},
                "boxes2d": [box | {"instance_id": at + 1, "label_id": labels[at]} for at, box in enumerate(records)],
                "occlusion": [{"instance_id": at + 1, "percent_visible": share} for at, share in enumerate(shares)],
                "metrics": {f"value_{at}": rng.random() for at in range(RANDOMIZERS)},
            }
        )
        moved = np.abs(boxes + rng.normal(0, 0.05, boxes.shape) * np.tile(sides, 2)).round(2).tolist()
        for box, guess, label, share in zip(boxes.tolist(), moved, labels, shares, strict=True):
            known = {"image_id": capture + 1, "category_id": label}
            annotations.append(known | {"id": len(annotations) + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
            if share >= HIDDEN and rng.random() < 0.95:
                results.append(known | {"bbox": guess, "score": rng.uniform(0.3, 1)})
            if rng.random() < 1 / 3:
                results.append(
                    known | {"bbox": [*(rng.random(2) * 600).tolist(), *box[2:]], "score": rng.uniform(0, 0.5)}
                )
    names = {number: f"class {number}" for number in range(1, classes + 1)}
    gtpipe.write(folder / "data", rows, labels={"boxes2d": names})
    images = [{"id": at + 1, "width": WIDTH, "height": HEIGHT} for at in range(captures)]
    categories = [{"id": number, "name": name} for number, name in names.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "truth.json").write_text(json.dumps(document))
    (folder / "results.json").write_text(json.dumps(results))


def make_pixels(folder: Path, captures: int, each: int, classes: int, width: int, height: int) -> None:
    """Write a dataset of discs, with predicted maps that are two pixels off, and the same as COCO results."""
    rng, results, (y, x) = np.random.default_rng(0), [], np.ogrid[:height, :width]

    def row(capture: int) -> dict:
        ids, labels = np.zeros((height, width), np.int32), np.int32([0, *rng.integers(1, classes + 1, each)])
        for id_, (across, down, radius) in enumerate(rng.uniform([0, 0, 0.03], [1, 1, 0.12], (each, 3)), 1):
            ids[(x - across * width) ** 2 + (y - down * height) ** 2 < (radius * width) ** 2] = id_
        moved, shown = np.asfortranarray(np.roll(ids, 2, axis=1)), np.unique(ids[ids > 0]).tolist()
        for id_ in shown:
            found = mask.encode((moved == id_).view(np.uint8))
            result = {"image_id": capture + 1, "category_id": int(labels[id_]), "score": rng.random()}
            results.append(result | {"segmentation": found | {"counts": found["counts"].decode()}})
        return {
            "instance": ids,
            "instances": [{"instance_id": id_, "label_id": int(labels[id_])} for id_ in shown],
            "semantic": labels[ids],
            "depth": np.float32(10 - ids / each),
            "predicted_semantic": labels[moved],
            "predicted_depth": np.float32(10 - moved / each),
        }

    names = {number: f"class {number}" for number in range(1, classes + 1)}
    kinds = {"predicted_semantic": "semantic", "predicted_depth": "depth"}
    labels = {"instances": names, "semantic": names}
    gtpipe.write(folder / "data", map(row, range(captures)), kinds=kinds, labels=labels)
    (folder / "results.json").write_text(json.dumps(results))


def time_pixels(folder: Path) -> None:
    true = ["instance", "instances", "semantic", "depth"]
    jobs = {"masks": folder / "results.json", "semantic": "predicted_semantic", "depth": "predicted_depth"}
    for task, predictions in jobs.items():
        data = gtpipe.open(folder / "data", columns=true if task == "masks" else [*true, predictions])
        gtpipe.evaluate(data[:1], predictions)  # which compiles the kernels
        found, _ = timed(f"{task}: figures", functools.partial(gtpipe.evaluate, data, predictions))
        timed(f"{task}: then the join and the ranking of causes", lambda found=found: found.causes)


def peer(folder: Path, reader: type, scorer: type) -> float:
    with contextlib.redirect_stdout(None):
        truth = reader(str(folder / "truth.json"))
        scoring = scorer(truth, truth.loadRes(str(folder / "results.json")), "bbox")
        scoring.params.maxDets = [1000]
        scoring.evaluate()
        scoring.accumulate()
    precision = np.asarray(scoring.eval["precision"])[:, :, :, 0]
    return float(precision[precision > -1].mean())


def timed(title: str, function):
    started, cpu = time.perf_counter(), time.process_time()
    result = function()
    seconds = time.perf_counter() - started
    print(f"{title:52} {seconds:6.2f} s   {time.process_time() - cpu:6.2f} s of CPU", flush=True)
    return result, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captures", type=int, default=2000)
    parser.add_argument("--objects", type=int, default=50, help="in each capture")
    parser.add_argument("--classes", type=int, default=20)
    parser.add_argument("--no-pycocotools", action="store_true", help="leave out the slow peer")
    parser.add_argument("--pixels", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"), help="the size of the masks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.pixels:
            make_pixels(folder, options.captures, options.objects, options.classes, *options.pixels)
            time_pixels(folder)
            return
        make(folder, options.captures, options.objects, options.classes)
        print(f"{options.captures * options.objects:,} objects of {options.classes} classes")
        evaluate = gtpipe.evaluate  # imports are charged to nobody
        found, scoring = timed(
            "gtpipe: figures, matches and confusion", lambda: evaluate(folder / "data", folder / "results.json")
        )
        causes, ranking = timed("gtpipe: then the join and the ranking of causes", lambda: found.causes)
        timed("gtpipe: then one field's buckets, with intervals", lambda: found.by("percent_visible"))
        assert causes[0].condition == f"percent_visible < {HIDDEN}", causes
        peers = {"hotcoco": (hotcoco.COCO, hotcoco.COCOeval)}
        peers |= {} if options.no_pycocotools else {"pycocotools": (coco.COCO, cocoeval.COCOeval)}
        for title, classes in peers.items():
            ap, seconds = timed(f"{title}: figures alone", lambda classes=classes: peer(folder, *classes))
            assert abs(ap - found.summary["ap"]) < 1e-9, (ap, found.summary["ap"])
            print(f"    the same AP, {ap:.6f}; gtpipe's scoring takes {scoring / seconds:.2f} times as long")
        print(f"Scoring and ranking: {scoring + ranking:.2f} s. The target is {TARGET_SECONDS} s for 100,000 objects.")


if __name__ == "__main__":
    main()
