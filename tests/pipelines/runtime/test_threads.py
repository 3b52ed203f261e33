import threading

import pytest

from gtpipe.pipelines.runtime.threads import ThreadPool


def test_the_first_items_tasks_run_first_even_if_it_is_read_last():
    done, second_is_read = [], threading.Event()

    def read(bundle):
        if bundle == [0]:
            second_is_read.wait()
        second_is_read.set()
        return bundle

    with ThreadPool(1, 3) as pool:
        for _ in range(2):
            done.clear()
            second_is_read.clear()
            list(pool.read_ahead(read, lambda item: pool.map(done.append, [item] * 3), [[0], [1], [2]]))
            assert done[:3] == [0, 0, 0] and sorted(done[3:]) == [1, 1, 1, 2, 2, 2]


def test_a_first_item_that_fails_leaves_no_driver_waiting():
    with pytest.raises(ZeroDivisionError), ThreadPool(1, 3) as pool:
        list(pool.read_ahead(list, lambda item: 1 / item, [[0], [1], [2]]))
