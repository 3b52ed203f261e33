"""The checksum XXH64, for kernels to call."""

import numpy as np

from gtpipe.perception.codecs.simd import Value, helper, inlined, read

_PRIME_1, _PRIME_2, _PRIME_3, _PRIME_4 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63
_START = tuple(np.array([(_PRIME_1 + _PRIME_2) % 2**64, _PRIME_2, 0, 2**64 - _PRIME_1], np.uint64).view(np.int64))


@helper
def xxh64(address: int, length: int) -> int:
    """Return the checksum, with seed 0 and as a signed integer. `length` must be a positive multiple of 32."""
    a, b, c, d = _START
    for at in range(address, address + length, 32):
        a, b = _next(a, read(at, 64)), _next(b, read(at + 8, 64))
        c, d = _next(c, read(at + 16, 64)), _next(d, read(at + 24, 64))
    return _finished(a, b, c, d, length)  # type: ignore[no-any-return]


def _rotated(word: Value, bits: int) -> Value:
    return word << bits | word >> 64 - bits


@inlined
def _next(lane: Value, word: Value) -> Value:
    return _rotated(lane + word * _PRIME_2, 31) * _PRIME_1


@inlined
def _finished(a: Value, b: Value, c: Value, d: Value, length: Value) -> Value:
    digest = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
    for lane in a, b, c, d:
        digest = (digest ^ _rotated(lane * _PRIME_2, 31) * _PRIME_1) * _PRIME_1 + _PRIME_4
    digest += length
    digest = (digest ^ digest >> 33) * _PRIME_2
    digest = (digest ^ digest >> 29) * _PRIME_3
    return digest ^ digest >> 32
