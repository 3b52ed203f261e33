"""Opening a large COCO file: gtpipe's time and peak memory against pycocotools', with and without polygons."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WIDTH, HEIGHT, CLASSES, OBJECTS_AN_IMAGE, VERTICES = 640, 480, 80, 10, 24
TARGET = 1.5

# Each runs in a new process, and is charged for its imports. It then gives the objects of some images, to compare.
MEASURED = """
import contextlib, json, sys, time, psutil
started, cpu = time.perf_counter(), time.process_time()
file, *wanted = sys.argv[1:]
with contextlib.redirect_stdout(None):
{opening}
seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
if sys.platform == "linux":  # ru_maxrss would start from the parent's
    peak = 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
elif sys.platform == "win32":
    peak = psutil.Process().memory_info().peak_wset
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
{sampling}
print(json.dumps([seconds, cpu, peak / 1e6, count, objects]))
"""
READERS = {
    "pycocotools": MEASURED.format(
        opening="    from pycocotools.coco import COCO\n    coco = COCO(file)",
        sampling="""
count, objects = len(coco.imgs), []
for each in (each for number in wanted for each in coco.imgToAnns[int(number)]):
    area = int(coco.annToMask(each).sum()) if "segmentation" in each else None
    objects.append([coco.cats[each["category_id"]]["name"], each["bbox"], area])
""",
    ),
    "gtpipe": MEASURED.format(
        opening="    import gtpipe\n    dataset = gtpipe.open(file)",
        sampling="""
import numpy as np
count, objects = len(dataset), []
for row in (dataset[int(number)] for number in wanted):
    assert row.has("rgb")
    shared = {each["instance_id"]: each["children"] for each in row.get("hierarchy", ())}
    for each in row["boxes2d"]:
        ids = [each["instance_id"], *shared.get(each["instance_id"], ())]
        area = int(np.isin(row["instance"].numpy(), ids).sum()) if "instance" in row else None
        objects.append([each["label"], [each[name] for name in ("x", "y", "width", "height")], area])
""",
    ),
}


def annotations(images: int, with_polygons: bool):
    """Yield each object's JSON, in no order of images, as in COCO's own files."""
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, VERTICES, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for number, image in enumerate(rng.integers(images, size=images * OBJECTS_AN_IMAGE).tolist()):
        points = (rng.uniform(100, 380, 2) + circle * rng.uniform(20, 100, (VERTICES, 1))).round(2)
        low, size = points.min(axis=0), np.ptp(points, axis=0).round(2)
        entry = {"segmentation": [points.ravel().tolist()]} if with_polygons else {}
        entry |= {"area": float(size.prod()), "iscrowd": 0, "image_id": image, "bbox": [*low.tolist(), *size.tolist()]}
        yield json.dumps(entry | {"category_id": number % CLASSES + 1, "id": number + 1}, separators=(",", ":"))


def write_labels(file: Path, names: list[str], with_polygons: bool) -> None:
    images = [{"file_name": name, "height": HEIGHT, "width": WIDTH, "id": at} for at, name in enumerate(names)]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, CLASSES + 1)]
    with file.open("w") as out:
        out.write(json.dumps({"images": images, "categories": categories})[:-1] + ', "annotations": [')
        out.writelines("," * bool(at) + each for at, each in enumerate(annotations(len(names), with_polygons)))
        out.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000, help=f"each has about {OBJECTS_AN_IMAGE} objects")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        file, names = Path(work, "instances.json"), [f"{number:012}.jpg" for number in range(arguments.images)]
        Path(work, "images").mkdir()
        for name in names:  # gtpipe looks for each image, and neither reader opens one
            Path(work, "images", name).touch()
        wanted = map(str, random.Random(0).sample(range(arguments.images), 20))
        command = [str(file), *wanted]
        for what in ("polygons", "boxes"):
            write_labels(file, names, with_polygons=what == "polygons")
            runs = {name: [] for name in READERS}
            for _ in range(arguments.repeats):
                for name, code in READERS.items():
                    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", code, *command])
                    runs[name].append(json.loads(output))
            if runs["gtpipe"][0][3:] != runs["pycocotools"][0][3:]:
                sys.exit("gtpipe and pycocotools read different objects.")
            best = {name: np.min([run[:3] for run in own], axis=0) for name, own in runs.items()}
            print(f"{len(names):,} images, {what}, {file.stat().st_size / 1e6:,.0f} MB")
            for name, (seconds, cpu, megabytes) in best.items():
                print(f"  {name:<12} {seconds:6.2f} s ({cpu:.2f} s of CPU) {megabytes:7,.0f} MB")
            time_ratio, _, memory_ratio = best["gtpipe"] / best["pycocotools"]
            print(f"  ratio        {time_ratio:6.2f} in time, {memory_ratio:.2f} in memory (target: {TARGET})")


if __name__ == "__main__":
    main()
