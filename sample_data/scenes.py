"""Seeded scenes. Axes are Unity's: x right, y up, z forward, and quaternions are x, y, z, w."""

import colorsys
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from random import Random
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
T = TypeVar("T")

CHECKS, PLANKS, STRIPES, DOTS, PRINT = range(5)
CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
CORNER_NAMES = ["_".join(p) for p in itertools.product(("left", "right"), ("bottom", "top"), ("back", "front"))]
NEAR, FAR = 0.3, 1000.0


@dataclass(frozen=True)
class Options:
    sequences: int
    steps: int
    width: int
    height: int
    objects: int
    cameras: int
    seed: int
    annotations: tuple[str, ...]
    like_groceries: bool
    parents: int = 0
    baseline: float = 0.0  # if not 0, the two cameras are a stereo pair


@dataclass(frozen=True)
class Label:
    id: int
    name: str
    sphere: bool
    size: tuple[float, float, float]
    pattern: int
    color: tuple[int, int, int]


@dataclass(frozen=True)
class Body:
    instance_id: int
    label: Label
    scale: float
    position: Floats
    rotation: Floats
    parent_id: int | None = None

    @property
    def size(self) -> Floats:
        return np.array(self.label.size) * self.scale

    @property
    def radius(self) -> float:
        """Of the smallest sphere that holds the body."""
        return self.scale * (self.label.size[0] if self.label.sphere else math.hypot(*self.label.size)) / 2


@dataclass(frozen=True)
class Camera:
    position: Floats
    rotation: Floats
    width: int
    height: int
    fov: float  # vertical, in degrees
    shift: tuple[float, float] = (0.0, 0.0)
    measures_range: bool = False

    @property
    def matrix(self) -> list[float]:
        """The upper-left 3x3 of the projection matrix, column by column."""
        zoom = 1 / math.tan(math.radians(self.fov) / 2)
        depth = -(FAR + NEAR) / (FAR - NEAR)
        return [zoom * self.height / self.width, 0.0, 0.0, 0.0, zoom, 0.0, *self.shift, depth]

    @property
    def intrinsics(self) -> tuple[float, float, float, float]:
        """fx, fy, cx, cy, measured from the image's top-left corner."""
        m, w, h = self.matrix, self.width / 2, self.height / 2
        return m[0] * w, m[4] * h, (1 - m[6]) * w, (1 + m[7]) * h

    def project(self, points: Floats) -> Floats:
        fx, fy, cx, cy = self.intrinsics
        x, y, z = np.moveaxis(points, -1, 0)
        return np.stack([cx + fx * x / z, cy - fy * y / z], axis=-1)

    def pose_of(self, body: Body) -> tuple[Floats, Floats]:
        """The body's centre and quaternion in this camera's frame."""
        centre = (body.position - self.position) @ rotation_matrix(self.rotation)
        return centre, multiply(self.rotation * (-1, -1, -1, 1), body.rotation)


TOYS = (
    Label(1, "crate", False, (0.9, 0.9, 0.9), PLANKS, (222, 160, 84)),
    Label(2, "ball", True, (0.95, 0.95, 0.95), STRIPES, (232, 76, 70)),
    Label(5, "carton", False, (0.7, 1.3, 0.5), STRIPES, (52, 130, 224)),
    Label(9, "gift box", False, (1.15, 0.6, 0.8), DOTS, (40, 178, 140)),
    Label(12, "globe", True, (0.75, 0.75, 0.75), CHECKS, (150, 96, 214)),
    Label(20, "pallet", False, (1.2, 0.15, 0.8), PLANKS, (128, 128, 0)),
)


def stream(*key: object) -> Random:
    """One stream per purpose, so that no frame depends on which frames came before it."""
    return Random(repr(key))


def shuffled(items: Iterable[T], rng: Random) -> list[T]:
    # Python promises the same numbers in later versions for random() only, not for shuffle().
    return sorted(items, key=lambda _: rng.random())


def rotation_matrix(quaternion: Floats) -> Floats:
    x, y, z, w = quaternion.tolist()
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
    )


def multiply(a: Floats, b: Floats) -> Floats:
    """The rotation b, then a."""
    (ax, ay, az, aw), (bx, by, bz, bw) = a.tolist(), b.tolist()
    return np.array(
        [
            aw * bx + ax * bw + ay * bz - az * by,
            aw * by - ax * bz + ay * bw + az * bx,
            aw * bz + ax * by - ay * bx + az * bw,
            aw * bw - ax * bx - ay * by - az * bz,
        ]
    )


def turn(axis: ArrayLike, degrees: float) -> Floats:
    half = math.radians(degrees) / 2
    return np.append(np.multiply(axis, math.sin(half)), math.cos(half))


def euler(pitch: float, yaw: float, roll: float) -> Floats:
    return multiply(turn((0, 1, 0), yaw), multiply(turn((1, 0, 0), pitch), turn((0, 0, 1), roll)))


def label_table(options: Options) -> tuple[Label, ...]:
    if not options.like_groceries:
        return TOYS
    rng, products = stream("products"), []
    for i in range(27):
        sphere = i % 9 == 0
        size = (rng.uniform(0.125, 0.21), rng.uniform(0.165, 0.25), rng.uniform(0.06, 0.12))
        r, g, b = (round(255 * c) for c in colorsys.hsv_to_rgb(i / 27, 0.85, 0.9 - 0.2 * (i % 2)))
        name = f"product_{'fruit' if sphere else 'packet'}_{i:02}"
        products.append(Label(1 + 3 * i, name, sphere, (size[0],) * 3 if sphere else size, PRINT, (r, g, b)))
    return (*products, replace(TOYS[-1], id=100))


def cameras_at(options: Options, sequence: int, step: int) -> list[Camera]:
    rng = stream(options.seed, "cameras", sequence)
    yaw = rng.uniform(-20, 25)  # with the sun behind the cameras
    size = options.width, options.height

    def orbit(pitch: float, yaw: float, roll: float, distance: float, aim: float) -> tuple[Floats, Floats]:
        rotation = euler(pitch, yaw, roll)
        return (0, aim, 0) - distance * rotation_matrix(rotation)[:, 2], rotation

    if options.like_groceries:
        yaw += 3 * math.sin(step)  # only a sway, as the goods are placed in the first step's view
        first = orbit(rng.uniform(55, 65), yaw, rng.uniform(-5, 5), 3.4, 0.0)
        second = orbit(rng.uniform(55, 65), yaw + 25, 5, 4.0, 0.0)
    else:
        yaw += 7 * step
        first = orbit(rng.uniform(5, 8), yaw, 0, 6.2, 1.7)
        second = orbit(rng.uniform(7, 10), yaw + 65, 0, 7.4, 1.5)
    main = Camera(*first, *size, fov=60 if options.like_groceries else 46, measures_range=options.like_groceries)
    if options.baseline:
        return [main, replace(main, position=main.position + options.baseline * rotation_matrix(main.rotation)[:, 0])]
    return [main, Camera(*second, *size, fov=38, shift=(0.15, 0.1), measures_range=True)][: options.cameras]


def bodies_at(options: Options, sequence: int, step: int) -> list[Body]:
    """The sequence's bodies, which spin from step to step and never touch each other or the ground."""
    rng = stream(options.seed, "bodies", sequence)
    labels = label_table(options)[:-1]  # the last label is in the table and in no frame
    camera = cameras_at(options, sequence, 0)[0]
    shrink = min(1.0, math.sqrt((100 if options.like_groceries else 12) / max(options.objects, 1)))
    # Ids name pooled objects: an id that comes back in another sequence has the same label and size.
    pool = shuffled(range(1, max(400, 4 * options.objects) + 1), rng)
    bodies: list[Body] = []
    centres, radii = np.zeros((options.objects, 3)), np.zeros(options.objects)
    for i, instance_id in enumerate(pool[: options.objects]):
        scale = shrink * stream(options.seed, "scale", instance_id).uniform(0.8, 1.25)
        if options.like_groceries:
            # Goods stand upright in the picture, and upright edges make a mask's file small.
            tilt = euler(rng.uniform(-8, 8), rng.uniform(-45, 45), rng.uniform(-4, 4))
            rotation = multiply(camera.rotation, tilt)
        else:
            rotation = euler(rng.uniform(-50, 50), rng.uniform(0, 360), rng.uniform(-50, 50))
        body = Body(instance_id, labels[instance_id % len(labels)], scale, np.zeros(3), rotation)
        for attempt in itertools.count():
            if options.like_groceries:
                position = spot_in_view(camera, rng)
            else:
                position = spot_near_ground(body.radius, 0.01 * attempt, rng)
            gaps = np.linalg.norm(centres[:i] - position, axis=1) - radii[:i]
            if gaps.min(initial=position[1]) >= body.radius:
                break
        centres[i], radii[i] = position, body.radius
        spin = turn((0, 1, 0), step * rng.uniform(-30, 30))
        bodies.append(replace(body, position=position, rotation=multiply(spin, rotation)))
    return with_parents(bodies, options.parents)


def with_parents(bodies: list[Body], count: int) -> list[Body]:
    """Each of the first `count` bodies adopts the two nearest later ones that are free. A child may adopt in turn."""
    for i, parent in enumerate(bodies[:count]):
        free = [j for j in range(i + 1, len(bodies)) if bodies[j].parent_id is None]
        distances = [np.linalg.norm(bodies[j].position - parent.position) for j in free]
        for place in np.argsort(distances)[:2]:
            bodies[free[place]] = replace(bodies[free[place]], parent_id=parent.instance_id)
    return bodies


def spot_near_ground(radius: float, lift: float, rng: Random) -> Floats:
    angle, distance = rng.uniform(0, math.tau), 2.9 * math.sqrt(rng.random())
    height = radius + (1.7 + lift) * rng.random() ** 3
    return np.array([distance * math.cos(angle), height, distance * math.sin(angle)])


def spot_in_view(camera: Camera, rng: Random) -> Floats:
    """A point in or just outside a 4:3 view, whatever the image's shape, so that there is always room."""
    ray = np.array([rng.uniform(-0.8, 0.8), rng.uniform(-0.6, 0.6), 1])
    return camera.position + rotation_matrix(camera.rotation) @ ray * rng.uniform(1.3, 2.3)
