"""The compiled codec against the one in Python, which other systems use."""

import subprocess
import sys

import numpy as np
import pytest
import xxhash

from gtpipe.perception.codecs import bands, native
from gtpipe.perception.codecs.filters import Filter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the compiled codec is for Linux")

RANDOM = np.random.default_rng(0)
GREY = (RANDOM.integers(-2, 3, (301, 333)).cumsum(axis=0) + RANDOM.integers(0, 200, 333)).astype(np.uint8)
STEPS = RANDOM.integers(-2, 3, (411, 157)).cumsum(axis=0)
ARRAYS = {
    Filter.NONE: RANDOM.integers(0, 256, 200_001, np.uint8),
    Filter.UP: GREY,
    Filter.GREEN_UP: np.dstack([GREY, GREY + 1, GREY]),
    Filter.WORD_UP: STEPS.astype(np.int32).view(np.float32),
    Filter.WORD_SLOPE: STEPS.cumsum(axis=0).astype(np.int32).view(np.float32),
}


def bands_of(stored, count):
    table = stored[: count * 12].view(bands.TABLE_ENTRY)
    return table, np.split(stored[count * 12 :], np.cumsum(table["length"])[:-1])


@pytest.mark.parametrize("which", Filter)
def test_both_choose_the_same_filter_and_pack_as_small(which, monkeypatch):
    array = ARRAYS[which]
    with monkeypatch.context() as patch:
        patch.delattr(bands, "_compressed")
        stored, packing = bands.pack(array, ())
    monkeypatch.setattr(native, "addresses", lambda: None)
    expected, expected_packing = bands.pack(array, ())
    assert packing == expected_packing and packing.filter == which
    assert len(stored) == pytest.approx(len(expected), rel=0.01)
    assert bands.unpack(stored, packing, out := np.empty(array.nbytes, np.uint8)) and out.tobytes() == array.tobytes()
    table, own = bands_of(stored, -(-array.nbytes // packing.band_size))
    assert table["checksum"].tolist() == [xxhash.xxh3_64_intdigest(band.data) for band in own]


@pytest.mark.parametrize("module", ["codecs.bulk_read", "codecs.bulk_write"])
def test_it_loads_while_another_thread_is_loading_numba(module):
    script = f"""
import concurrent.futures, sys, time
import gtpipe.perception.store
assert "numba" not in sys.modules
loading = concurrent.futures.ThreadPoolExecutor().submit(__import__, "numba")
while "numba" not in sys.modules:
    time.sleep(0.001)
import gtpipe.perception.{module}
loading.result()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_python_packs_where_a_library_lacks_the_private_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "xxhash._xxhash", None)
    monkeypatch.setattr(native, "addresses", native.addresses.__wrapped__)
    stored, packing = bands.pack(GREY, ())
    assert bands.unpack(stored, packing, out := np.empty(GREY.nbytes, np.uint8)) and out.tobytes() == GREY.tobytes()
