"""OpenCV's two models of lens distortion. They act on the x and y of rays at a depth of 1, with y down."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.model.element_type import Array

MOST_COEFFICIENTS = 8
TANGENTIAL = slice(3, 1, -1)
"""Brown's p2 and p1. They are the x and y of a vector, which turns and mirrors with the image."""

# A fisheye sees up to a right angle from its axis. Further out than 85 degrees, Brown's tangential terms take over.
_WIDEST_FISHEYE, _WIDEST_BROWN = math.radians(89.9), math.radians(85)
_SAMPLES = 8192
_TOLERANCE, _MOST_ROUNDS = 1e-9, 50
_TINY = 1e-30


class Distortion(NamedTuple):
    """Brown's k1, k2, p1, p2, k3, k4, k5 and k6; or a fisheye's k1 to k4, followed by zeros.

    A fitted polynomial usually turns back somewhere, and would put rays from far outside the view into the image. So
    the lens sees only as far from its axis as the distorted radius keeps growing: its `reach`.
    """

    is_fisheye: bool
    coefficients: tuple[float, ...]

    @classmethod
    def of(cls, is_fisheye: bool, coefficients: Sequence[float] | Array) -> "Distortion":
        """Make one from as many coefficients as are given."""
        return cls(bool(is_fisheye), (*map(float, coefficients), *[0.0] * MOST_COEFFICIENTS)[:MOST_COEFFICIENTS])

    @property
    def reach(self) -> float:
        """The radius of the outermost ray that the lens sees."""
        return math.tan(self._curve()[0][-1])

    def apply(self, x: Any, y: Any, library: Any = np) -> tuple[Any, Any]:
        """Distort rays. One that is out of reach lands on the rim of the view.

        `library` has `sqrt`, `arctan` and `minimum` for the type of x and y.
        """
        radius = library.sqrt(x * x + y * y + _TINY)
        held = library.minimum(radius, self.reach)
        scale = self._radius(held, library) / radius
        p2, p1 = self.coefficients[TANGENTIAL]
        if self.is_fisheye or not (p1 or p2):
            return x * scale, y * scale
        square, shrink = held * held, held / radius
        scale = scale + (x * p2 + y * p1) * shrink * shrink * 2
        return x * scale + square * p2, y * scale + square * p1

    def undo(self, x: Array, y: Array) -> tuple[Array, Array]:
        """The rays that land at these places, or NaN where none does.

        It inverts the radial part by a table, and corrects its aim by what the whole model then misses.
        """
        angles, radii = self._curve()
        shape = np.broadcast_shapes(np.shape(x), np.shape(y))
        goal = np.array(np.broadcast_arrays(x, y), float).reshape(2, -1)
        rays, places, aim, last = np.full_like(goal, np.nan), np.arange(goal.shape[1]), goal, np.inf
        for _ in range(_MOST_ROUNDS):
            radius = np.sqrt(aim[0] * aim[0] + aim[1] * aim[1] + _TINY)
            guess = aim * (np.tan(np.interp(radius, radii, angles)) / radius)
            miss = goal - self.apply(*guess)
            error = np.abs(miss[0]) + np.abs(miss[1])
            is_done = error <= _TOLERANCE
            rays[:, places[is_done]] = guess[:, is_done]
            if not len(closer := np.flatnonzero(~is_done & (error < 0.9 * last))):
                break
            places, goal, aim, last = places[closer], goal[:, closer], (aim + miss)[:, closer], error[closer]
        return rays[0].reshape(shape), rays[1].reshape(shape)

    def _radius(self, radius: Any, library: Any = np) -> Any:
        """The radial part of the model."""
        k = self.coefficients
        if self.is_fisheye:
            angle = library.arctan(radius)
            return angle * _series(angle * angle, k[:4])
        square = radius * radius
        return radius * _series(square, (k[0], k[1], k[4])) / _series(square, k[5:])

    def _curve(self) -> tuple[Array, Array]:
        k = self.coefficients
        return _curve(self if self.is_fisheye else self._replace(coefficients=(*k[:2], 0.0, 0.0, *k[4:])))


def _series(square: Any, coefficients: Sequence[float]) -> Any:
    """1 + a * square + b * square ** 2 + ..."""
    total: Any = 0.0
    for coefficient in np.trim_zeros(list(coefficients), "b")[::-1]:
        total = square * (total + coefficient)
    return total + 1.0


@functools.lru_cache(64)
def _curve(distortion: Distortion) -> tuple[Array, Array]:
    """Angles from the axis and their distorted radii, as far as those grow."""
    angles = np.linspace(0, _WIDEST_FISHEYE if distortion.is_fisheye else _WIDEST_BROWN, _SAMPLES)
    with np.errstate(all="ignore"):
        radii = distortion._radius(np.tan(angles))
    count = 1 + np.argmin(np.append(np.diff(radii) > 0, False))
    return angles[:count], radii[:count]
