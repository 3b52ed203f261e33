"""Casts one ray through the centre of each pixel, in float64 and in the camera's frame.

A ray is (a, b, 1), so the parameter of a hit is its planar depth. Colours are sRGB in 0..255.
All compiled code stays in this file, because numba's cache does not notice edits to another.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scenes import CHECKS, CORNERS, DOTS, PLANKS, STRIPES, Body, Camera, Floats, rotation_matrix

Ints = NDArray[np.int64]
Vector = tuple[float, float, float]
Intrinsics = tuple[float, float, float, float]

GROUND, SKY = -1, -2
GROUND_RADIUS = 5.0
SUN = np.array([-0.4, 0.8, -0.45]) / math.hypot(0.4, 0.8, 0.45)
CREAM, INK = (250.0, 244.0, 228.0), (30.0, 26.0, 34.0)


class Shapes(NamedTuple):
    centre: Floats
    axes: Floats  # body to camera
    half: Floats
    sphere: NDArray[np.bool_]


class Paint(NamedTuple):
    pattern: Ints
    color: Floats
    seed: Ints


@dataclass(frozen=True)
class View:
    """What one camera sees. Arrays with one entry per body are in the order of `bodies`."""

    camera: Camera
    bodies: list[Body]
    shapes: Shapes
    corners: Floats
    index: Ints  # each pixel's body, GROUND or SKY
    depth: Floats  # planar; 0 for the sky
    visible: Ints  # pixels
    in_frame: Ints  # pixels, if nothing hid the body
    whole: Ints  # pixels, if the image had no edges either
    extent: Ints  # of the visible pixels: left, top, right, bottom, the last two exclusive

    def slopes(self) -> tuple[Floats, Floats]:
        """The rays' a for each column and b for each row, shaped to broadcast."""
        fx, fy, cx, cy = self.camera.intrinsics
        a = (np.arange(self.camera.width) + 0.5 - cx) / fx
        b = (cy - 0.5 - np.arange(self.camera.height)[:, None]) / fy
        return a, b

    def points(self) -> Floats:
        a, b = self.slopes()
        return np.stack([a * self.depth, b * self.depth, self.depth], axis=-1)

    def range(self) -> Floats:
        a, b = self.slopes()
        return self.depth * np.sqrt(a * a + b * b + 1)

    def normals(self) -> Floats:
        """Unit vectors; 0 for the sky."""
        return _normals(self.shapes, self.index, self.points(), rotation_matrix(self.camera.rotation))

    def hides(self, point: Floats) -> bool:
        """Whether any surface lies between the camera and the point."""
        ray = (point[0] / point[2], point[1] / point[2], 1.0)
        return bool(_nearest(self.shapes, (0.0, 0.0, 0.0), ray) < point[2] - 1e-9)


def look(camera: Camera, bodies: list[Body]) -> View:
    poses = [camera.pose_of(body) for body in bodies]
    shapes = Shapes(
        np.array([centre for centre, _ in poses]).reshape(-1, 3),
        np.array([rotation_matrix(rotation) for _, rotation in poses]).reshape(-1, 3, 3),
        np.array([body.size / 2 for body in bodies]).reshape(-1, 3),
        np.array([body.label.sphere for body in bodies], dtype=bool),
    )
    corners = shapes.centre[:, None] + (CORNERS * shapes.half[:, None]) @ shapes.axes.transpose(0, 2, 1)
    assert (corners[..., 2] > 0).all(), "a body that reaches behind the camera has no screen rectangle"
    outline = camera.project(corners)
    rectangles = np.hstack([np.floor(outline.min(axis=1)), np.ceil(outline.max(axis=1))]).astype(np.int64)
    size = camera.height, camera.width
    index, depth = _cast_ground(size, camera.intrinsics, camera.position, rotation_matrix(camera.rotation))
    in_frame, whole = _cast_bodies(shapes, rectangles, camera.intrinsics, index, depth)
    visible, extent = _measure(index, len(bodies))
    return View(camera, bodies, shapes, corners, index, depth, visible, in_frame, whole, extent)


def photograph(view: View, like_groceries: bool) -> NDArray[np.uint8]:
    """The RGBA picture. Shadows and anti-aliasing are too slow for the benchmarks' frames."""
    camera, bodies = view.camera, view.bodies
    samples = 1 if like_groceries else max(1, min(3, 1280 // max(camera.width, camera.height)))
    if samples > 1:
        view = look(replace(camera, width=camera.width * samples, height=camera.height * samples), bodies)
    paint = Paint(
        np.array([body.label.pattern for body in bodies], dtype=np.int64),
        np.array([body.label.color for body in bodies], dtype=np.float64).reshape(-1, 3),
        np.array([body.label.id for body in bodies], dtype=np.int64),
    )
    pose = camera.position, rotation_matrix(camera.rotation)
    return _shade(
        view.shapes,
        paint,
        view.index,
        view.depth,
        view.camera.intrinsics,
        *pose,
        samples,
        like_groceries,
    )


@njit(cache=True, inline="always")
def _rotate(m: Floats, v: Vector) -> Vector:
    return (
        m[0, 0] * v[0] + m[0, 1] * v[1] + m[0, 2] * v[2],
        m[1, 0] * v[0] + m[1, 1] * v[1] + m[1, 2] * v[2],
        m[2, 0] * v[0] + m[2, 1] * v[1] + m[2, 2] * v[2],
    )


@njit(cache=True)
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@njit(cache=True)
def _ray(k: Intrinsics, row: int, col: int) -> Vector:
    return (col + 0.5 - k[2]) / k[0], -(row + 0.5 - k[3]) / k[1], 1.0


# The inner loops take one body as plain tuples: passing arrays costs more than the arithmetic.
Solid = tuple[Vector, tuple[Vector, Vector, Vector], Vector, bool]


@njit(cache=True, inline="always")
def _solid(shapes: Shapes, i: int) -> Solid:
    c, m, h = shapes.centre, shapes.axes, shapes.half
    x, y, z = (
        (m[i, 0, 0], m[i, 1, 0], m[i, 2, 0]),
        (m[i, 0, 1], m[i, 1, 1], m[i, 2, 1]),
        (m[i, 0, 2], m[i, 1, 2], m[i, 2, 2]),
    )
    return (c[i, 0], c[i, 1], c[i, 2]), (x, y, z), (h[i, 0], h[i, 1], h[i, 2]), shapes.sphere[i]


@njit(cache=True, error_model="numpy")
def _hit(solid: Solid, origin: Vector, ray: Vector) -> float:
    """Where the ray enters the body, or infinity."""
    centre, axes, half, sphere = solid
    offset = origin[0] - centre[0], origin[1] - centre[1], origin[2] - centre[2]
    if sphere:
        a, b = _dot(ray, ray), _dot(ray, offset)
        reach = b * b - a * (_dot(offset, offset) - half[0] ** 2)
        return (-b - math.sqrt(reach)) / a if reach >= 0 and b < 0 else math.inf
    enter, leave = 0.0, math.inf
    for axis in range(3):
        start, inverse = _dot(axes[axis], offset), 1 / _dot(axes[axis], ray)
        low, high = (-half[axis] - start) * inverse, (half[axis] - start) * inverse
        enter, leave = max(enter, min(low, high)), min(leave, max(low, high))
    return enter if enter <= leave else math.inf


@njit(cache=True)
def _nearest(shapes: Shapes, origin: Vector, ray: Vector) -> float:
    nearest = math.inf
    for i in range(len(shapes.sphere)):
        nearest = min(nearest, _hit(_solid(shapes, i), origin, ray))
    return nearest


@njit(cache=True)
def _surface(solid: Solid, point: Vector) -> tuple[Vector, float, float]:
    """The unit normal at a point of the body, and texture coordinates in -1..1."""
    centre, axes, half, sphere = solid
    p = point[0] - centre[0], point[1] - centre[1], point[2] - centre[2]
    x, y, z = _dot(axes[0], p) / half[0], _dot(axes[1], p) / half[1], _dot(axes[2], p) / half[2]
    if sphere:
        normal = p[0] / half[0], p[1] / half[0], p[2] / half[0]
        return normal, math.atan2(x, z) / math.pi, math.atan2(y, math.hypot(x, z)) * 2 / math.pi
    if abs(x) >= max(abs(y), abs(z)):
        axis, side, u, v = axes[0], x, z, y
    elif abs(y) >= abs(z):
        axis, side, u, v = axes[1], y, x, z
    else:
        axis, side, u, v = axes[2], z, x, y
    sign = math.copysign(1.0, side)
    return (sign * axis[0], sign * axis[1], sign * axis[2]), u, v


@njit(cache=True)
def _cast_ground(size: tuple[int, int], k: Intrinsics, eye: Floats, to_world: Floats) -> tuple[Ints, Floats]:
    index, depth = np.full(size, SKY), np.zeros(size)
    for row in range(size[0]):
        for col in range(size[1]):
            x, y, z = _rotate(to_world, _ray(k, row, col))
            if y < 0:
                t = -eye[1] / y
                if (eye[0] + t * x) ** 2 + (eye[2] + t * z) ** 2 < GROUND_RADIUS**2:
                    index[row, col], depth[row, col] = GROUND, t
    return index, depth


@njit(cache=True)
def _cast_bodies(shapes: Shapes, rectangles: Ints, k: Intrinsics, index: Ints, depth: Floats) -> tuple[Ints, Ints]:
    height, width = index.shape
    in_frame, whole = np.zeros(len(rectangles), np.int64), np.zeros(len(rectangles), np.int64)
    for i in range(len(rectangles)):
        left, top, right, bottom = rectangles[i]
        if right <= 0 or bottom <= 0 or left >= width or top >= height:
            continue
        solid = _solid(shapes, i)
        for row in range(top, bottom):
            for col in range(left, right):
                t = _hit(solid, (0.0, 0.0, 0.0), _ray(k, row, col))
                if t == math.inf:
                    continue
                whole[i] += 1
                if 0 <= row < height and 0 <= col < width:
                    in_frame[i] += 1
                    if index[row, col] == SKY or t < depth[row, col]:
                        index[row, col], depth[row, col] = i, t
    return in_frame, whole


@njit(cache=True)
def _measure(index: Ints, count: int) -> tuple[Ints, Ints]:
    visible, extent = np.zeros(count, np.int64), np.zeros((count, 4), np.int64)
    for row in range(index.shape[0]):
        for col in range(index.shape[1]):
            i = index[row, col]
            if i >= 0:
                if visible[i] == 0:
                    extent[i, 0], extent[i, 1] = col, row
                visible[i] += 1
                extent[i, 0] = min(extent[i, 0], col)
                extent[i, 2] = max(extent[i, 2], col + 1)
                extent[i, 3] = row + 1
    return visible, extent


@njit(cache=True)
def _normals(shapes: Shapes, index: Ints, points: Floats, to_world: Floats) -> Floats:
    out = np.zeros_like(points)
    for row in range(index.shape[0]):
        for col in range(index.shape[1]):
            i, p = index[row, col], points[row, col]
            if i != SKY:
                up = to_world[1, 0], to_world[1, 1], to_world[1, 2]
                normal = up if i == GROUND else _surface(_solid(shapes, i), (p[0], p[1], p[2]))[0]
                for c in range(3):
                    out[row, col, c] = normal[c]
    return out


@njit(cache=True)
def _shade(
    shapes: Shapes,
    paint: Paint,
    index: Ints,
    depth: Floats,
    k: Intrinsics,
    eye: Floats,
    to_world: Floats,
    samples: int,
    like_groceries: bool,
) -> NDArray[np.uint8]:
    height, width = index.shape[0] // samples, index.shape[1] // samples
    out = np.full((height, width, 4), 255, np.uint8)
    sun = _rotate(to_world.T, (SUN[0], SUN[1], SUN[2]))
    up = to_world[1, 0], to_world[1, 1], to_world[1, 2]
    for y in range(height):
        for x in range(width):
            red = green = blue = 0.0
            for row in range(y * samples, (y + 1) * samples):
                for col in range(x * samples, (x + 1) * samples):
                    i, t, ray = index[row, col], depth[row, col], _ray(k, row, col)
                    heading = _rotate(to_world, ray)
                    point, light = (t * ray[0], t * ray[1], t), 1.0
                    if i == SKY:
                        normal, color = up, _sky_color(heading[1] / math.sqrt(_dot(ray, ray)))
                    elif i == GROUND:
                        east, north = eye[0] + t * heading[0], eye[2] + t * heading[2]
                        normal, color = up, _ground_color(east, north, like_groceries)
                    else:
                        normal, u, v = _surface(_solid(shapes, i), point)
                        base = paint.color[i, 0], paint.color[i, 1], paint.color[i, 2]
                        color = _surface_color(paint.pattern[i], base, paint.seed[i], u, v)
                    if i != SKY:
                        direct = max(0.0, _dot(normal, sun))
                        if direct > 0 and not like_groceries:
                            # Start just off the surface, or it would shadow itself.
                            start = point[0] + 1e-6 * sun[0], point[1] + 1e-6 * sun[1], t + 1e-6 * sun[2]
                            if _nearest(shapes, start, sun) < math.inf:
                                direct = 0.0
                        light = 0.72 + 0.06 * _dot(normal, up) + 0.28 * direct
                    red += light * color[0]
                    green += light * color[1]
                    blue += light * color[2]
            for c, total in enumerate((red, green, blue)):
                out[y, x, c] = int(min(255.0, max(0.0, total / samples**2 + 0.5)))
    return out


@njit(cache=True)
def _noise(x: int, y: int, seed: int) -> float:
    """A hash in 0..1. It uses integers only, so that it is the same on every platform."""
    h = (x * 374761393 + y * 668265263 + seed * 1274126177) & 0xFFFFFFFF
    h = ((h ^ (h >> 15)) * 1540483477) & 0xFFFFFFFF
    h = ((h ^ (h >> 13)) * 1103515245) & 0xFFFFFFFF
    return (h ^ (h >> 16)) / 2.0**32


@njit(cache=True)
def _clouds(u: float, v: float, seed: int) -> float:
    x, y = math.floor(u), math.floor(v)
    s, t = u - x, v - y
    top = (1 - s) * _noise(x, y, seed) + s * _noise(x + 1, y, seed)
    bottom = (1 - s) * _noise(x, y + 1, seed) + s * _noise(x + 1, y + 1, seed)
    return (1 - t) * top + t * bottom


@njit(cache=True)
def _mix(a: Vector, b: Vector, share: float) -> Vector:
    s = min(1.0, max(0.0, share))
    return a[0] + s * (b[0] - a[0]), a[1] + s * (b[1] - a[1]), a[2] + s * (b[2] - a[2])


@njit(cache=True)
def _sky_color(elevation: float) -> Vector:
    return _mix((226.0, 238.0, 248.0), (120.0, 176.0, 236.0), 0.3 + 2.6 * elevation)


@njit(cache=True)
def _ground_color(x: float, z: float, like_groceries: bool) -> Vector:
    if like_groceries:
        return _mix((158.0, 154.0, 158.0), (178.0, 174.0, 177.0), _clouds(x, z, 0))
    return (226.0, 220.0, 206.0) if (math.floor(x) + math.floor(z)) % 2 else (198.0, 194.0, 184.0)


@njit(cache=True)
def _surface_color(pattern: int, base: Vector, seed: int, u: float, v: float) -> Vector:
    """The colour at (u, v), each in -1..1 across a face."""
    if pattern == CHECKS:
        return _mix(base, CREAM, 0.6 * ((math.floor(4 * u) + math.floor(2 * v)) % 2))
    if pattern == STRIPES:
        return CREAM if math.floor(2.5 * v + 0.5) % 2 else base
    if pattern == DOTS:
        return CREAM if math.hypot(1.5 * (u + 1) % 1 - 0.5, (v + 1) % 1 - 0.5) < 0.24 else base
    if pattern == PLANKS:
        if max(abs(u), abs(v)) > 0.78 or abs(u - v) < 0.16:
            return _mix(base, INK, 0.3)
        return _mix(base, INK, 0.4 if 2.5 * v % 1 < 0.1 else 0.15 * _clouds(2 * u, 14 * v, seed))
    return _packaging(base, seed, u, v)


@njit(cache=True)
def _packaging(base: Vector, seed: int, u: float, v: float) -> Vector:
    """A headline, a photograph and small print: fine detail in every colour channel."""
    color = _mix(base, INK, 0.45 * _clouds(1.5 * u, 1.5 * v, seed))
    if math.hypot(u - 0.15, 1.3 * (v + 0.4)) < 0.7:
        light = 0.5 * _clouds(9 * u, 12 * v, seed) + 0.5 * _clouds(16 * u, 22 * v, seed + 1)
        tint = _mix((250.0, 210.0, 120.0), (220.0, 110.0, 70.0), _clouds(7 * u, 9 * v, seed + 2))
        return _mix(INK, tint, 1.7 * light - 0.15)
    if 0.4 < v < 0.8 and abs(u) < 0.85:
        return _mix(color, CREAM, 8 * (_clouds(9 * u, 9 * v, seed + 3) - 0.45))
    if v < 0.3 and 9 * v % 1 < 0.5:
        return _mix(color, CREAM, 3 * (_clouds(28 * u, 36 * v, seed + 4) - 0.5))
    return color
