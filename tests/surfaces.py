"""Holding a row's pixels against its 3D boxes and its flow, in formulas that owe nothing to gtpipe."""

import numpy as np


def points_of(row, *, shift=0.0, column=None, is_range=None):
    """The (H, W, 3) points in the camera's frame. The options misread the row on purpose."""
    camera, column = row["camera"], column or ("depth" if "depth" in row else "range")
    distances = row[column].numpy().astype(float)
    v, u = np.indices(distances.shape) + 0.5 + shift
    rays = np.stack([(u - camera["cx"]) / camera["fx"], (camera["cy"] - v) / camera["fy"], np.ones_like(u)], -1)
    if column == "range" if is_range is None else is_range:
        rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    return rays * distances[..., None]


def rotated(quaternion, vectors, sign=1):
    axis, w = sign * np.array(quaternion[:3]), quaternion[3]
    return vectors + 2 * np.cross(axis, np.cross(axis, vectors) + w * np.asarray(vectors))


def in_world(row, points):
    return rotated(row["camera"]["rotation"], points) + row["camera"]["position"]


def beyond(box, points):
    """How far each point lies outside the box along one of its axes. It is negative inside."""
    offsets = rotated(box["rotation"], points - box["translation"], -1)
    return (np.abs(offsets) - np.divide(box["size"], 2)).max(axis=-1)


def beyond_own_boxes(rows, **options):
    """`beyond` for each pixel of each object."""
    found = []
    for row in rows:
        points, ids = points_of(row, **options), row["instance"].numpy()
        found += [beyond(box, points[ids == box["instance_id"]]) for box in row["boxes3d"]]
    return np.concatenate(found)


def carried(start, end, column="flow", change=lambda flow: flow, lowest_id=1):
    """For each object pixel whose flow stays in the frame, whether it ends on its own id."""
    ids, later, flow = start["instance"].numpy(), end["instance"].numpy(), change(start[column].numpy())
    y, x = np.nonzero(ids >= lowest_id)
    u, v = np.floor(np.array([x, y]) + 0.5 + flow[y, x].T).astype(int)
    stays = (u >= 0) & (u < ids.shape[1]) & (v >= 0) & (v < ids.shape[0])
    return later[v[stays], u[stays]] == ids[y, x][stays]
