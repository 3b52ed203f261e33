"""JSON as users save it reads as Python's own parser reads it."""

import json

import numpy as np
import pytest

from gtpipe.perception.io.source_files import read_json

TEXTS = [
    '{"a": 1, "b": 2, "a": [-0, -0.0, 1.0, 1E2, 1e-999, 5e-324, 0.1000000000000000055511151231257827]}',
    "[18446744073709551616, -9223372036854775809, 123456789012345678901234567890]",
    "[1e999, -1e999]",
    "[NaN, Infinity, -Infinity]",
    '["\\ud83d\\ude00", "é\\u0000", "\\/"]\r\n',
    '["\\ud83d", "\\ude00x"]',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("text", TEXTS)
def test_values_and_their_types_are_pythons(tmp_path, text, encoding):
    (file := tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert repr(read_json(file)) == repr(json.loads(text, parse_constant=str))


def test_decimals_are_rounded_to_the_nearest_float(tmp_path):
    rng = np.random.default_rng(0)
    texts = [f"{rng.random():.{rng.integers(1, 30)}f}e{rng.integers(-320, 300)}" for _ in range(5000)]
    (file := tmp_path / "a.json").write_text(f"[{','.join(texts)}]")
    assert read_json(file) == list(map(float, texts))
