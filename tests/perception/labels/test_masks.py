"""A capture's instance mask, which is decoded when it is first needed."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gtpipe.perception.labels.masks import InstanceMask


def test_threads_decode_their_masks_at_the_same_time_and_each_once():
    both_are_reading = threading.Barrier(2, timeout=5)

    def read():
        both_are_reading.wait()
        return np.array([[0, 7, 7]])

    masks = [InstanceMask(read, {}), InstanceMask(read, {})]
    with ThreadPoolExecutor(2) as pool:
        assert [counts.tolist() for counts, _ in pool.map(lambda mask: mask.measure([7]), masks)] == [[2], [2]]
    assert masks[0].ids.tolist() == [[0, 7, 7]]
