"""Small datasets drawn by hand, and ways to read what an export made of them."""

import json

import numpy as np
from rows import extents

import gtpipe
from gtpipe.perception import Column
from gtpipe.perception.model import kinds

ODD_LABELS = {1: "no", 5: "a/b", 6: "<b>", 7: "=1+1", 9: "椅子", 11: 'a "b" \\ 😀', 12: "</script><img src=x>"}
HEIGHT, WIDTH = 24, 32


def capture(mask, label_ids, labels, **more):
    """`label_ids` has the label of each instance id in the mask."""
    named = {id_: {"instance_id": id_, "label_id": label, "label": labels[label]} for id_, label in label_ids.items()}
    boxes = extents(mask).items()
    boxes = [named[id_] | dict(zip(("x", "y", "width", "height"), map(float, box), strict=True)) for id_, box in boxes]
    height, width = mask.shape
    camera = {"width": width, "height": height, "fx": 30.0, "fy": 30.0, "cx": width / 2, "cy": height / 2}
    return {
        "rgb": np.dstack([mask * 40 % 256] * 3).astype(np.uint8),
        "instance": mask.astype(np.int32),
        "instances": list(named.values()),
        "boxes2d": boxes,
        "camera": camera | {"position": [0, 0, 0], "rotation": [0, 0, 0, 1], "projection": "perspective"},
    } | more


def written(path, captures, labels):
    names = {name for each in captures for name in each}
    columns = {
        name: Column.of_kind(name, kind, labels=labels, objects="instances" if name == "instance" else None)
        for name in names
        if (kind := kinds.KINDS.get(name.partition("_")[0]))
    }
    return gtpipe.write(path, captures, kinds=columns).destination


def stripes(labels):
    """A capture with one object of each label."""
    mask = np.zeros((HEIGHT, WIDTH), np.int32)
    for place in range(len(labels)):
        mask[4:20, 4 * place + 1 : 4 * place + 4] = place + 1
    return capture(mask, dict(enumerate(labels, 1)), labels)


def holed_video(path, unlabelled, count=40):
    """A sequence at 30 frames a second, some of whose steps have no labels. An image's values are its step."""
    rows = [
        stripes({1: "a", 5: "b"})
        | {"run": "run", "sequence": 0, "step": at, "sensor": "camera", "extras": {"timestamp": at / 30}}
        | {"rgb": np.full((HEIGHT, WIDTH, 3), at, np.uint8)}
        | ({"boxes2d": None, "instance": None} if at in unlabelled else {})
        for at in range(count)
    ]
    names = "rgb", "boxes2d", "instance", "instances", "camera"
    return gtpipe.write(path, rows, kinds={name: name for name in names} | {"extras": "json"}).destination


def sources(export):
    return [json.loads(line) for line in (export / "sources.jsonl").read_text().splitlines()]


def summary(export):
    return json.loads((export / "export.json").read_text())


def paired(export, source):
    """Each line of the export's map, with the capture that it names."""
    keys = "run", "sequence", "step", "sensor"
    captures = {tuple(each[key] for key in keys): each for each in gtpipe.open(source)}
    pairs = [(line, captures[tuple(line[key] for key in keys)]) for line in sources(export)]
    assert pairs
    return pairs


def by_id(records):
    return {record["instance_id"]: record for record in records}
