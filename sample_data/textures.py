"""Procedural colours, as sRGB in 0..255."""

import math

from numba import njit
from scenes import CHECKS, DOTS, PLANKS, STRIPES

Vector = tuple[float, float, float]

CREAM = (250.0, 244.0, 228.0)
INK = (30.0, 26.0, 34.0)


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
def sky_color(elevation: float) -> Vector:
    return _mix((226.0, 238.0, 248.0), (120.0, 176.0, 236.0), 0.3 + 2.6 * elevation)


@njit(cache=True)
def ground_color(x: float, z: float, like_groceries: bool) -> Vector:
    if like_groceries:
        return _mix((150.0, 146.0, 150.0), (186.0, 182.0, 184.0), _clouds(2 * x, 2 * z, 0))
    return (226.0, 220.0, 206.0) if (math.floor(x) + math.floor(z)) % 2 else (198.0, 194.0, 184.0)


@njit(cache=True)
def surface_color(pattern: int, base: Vector, seed: int, u: float, v: float) -> Vector:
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
        light = 0.5 * _clouds(9 * u, 12 * v, seed) + 0.5 * _clouds(25 * u, 32 * v, seed + 1)
        tint = _mix((250.0, 210.0, 120.0), (220.0, 110.0, 70.0), _clouds(12 * u, 16 * v, seed + 2))
        return _mix(INK, tint, 1.7 * light - 0.15)
    if 0.4 < v < 0.8 and abs(u) < 0.85:
        return _mix(color, CREAM, 8 * (_clouds(9 * u, 9 * v, seed + 3) - 0.45))
    if v < 0.3 and 9 * v % 1 < 0.5:
        return _mix(color, CREAM, 3 * (_clouds(28 * u, 36 * v, seed + 4) - 0.5))
    return color
