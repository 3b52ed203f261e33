"""What one loader leaves for the next: that it is taken, that it is never stale, and that it is given back."""

import functools
import gc
import multiprocessing
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gtpipe
from gtpipe.errors import DataError
from gtpipe.perception.store.captures_file import CapturesReader
from gtpipe.pipelines.loader import reuse
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.runner import Runner

ROWS = 200


@pytest.fixture(autouse=True)
def _nothing_kept(monkeypatch):
    monkeypatch.setattr(reuse, "_kept_by", functools.cache(lambda process: reuse.Kept()))
    yield
    reuse.kept().clear()


def write(path, first=0, **options):
    rows = ({"number": number, "x": np.float32([number, 1])} for number in range(first, first + ROWS))
    return gtpipe.write(path, rows, **options).destination


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data")


def adding(amount):
    return [{"use": "ops.add", "input": "x", "b": amount}]


def values(*arguments, **options):
    return np.concatenate([batch["x"].numpy()[:, 0] for batch in gtpipe.batches(*arguments, **options)]).tolist()


def expected(first):
    return list(range(first, first + ROWS))


def pool_threads():
    return {each for each in threading.enumerate() if each.name.startswith("gtpipe-") and not each.daemon}


def test_a_later_call_decodes_no_labels_traces_no_plan_and_keeps_the_threads(data, monkeypatch):
    before = pool_threads()
    assert values(data, adding(1), workers=1) == expected(1)
    threads = pool_threads() - before
    monkeypatch.delattr(CapturesReader, "read")
    monkeypatch.delattr(Plan, "_trace")
    assert values(data, adding(1), workers=1) == expected(1)
    assert threads and threads <= pool_threads()


def test_rows_are_counted_once_for_the_same_data_and_steps(tmp_path, monkeypatch):
    def length(source, column):
        return len(gtpipe.batches(source, [{"use": "filter_frames", "has": column}], 1))

    rows = [{"a": "x", "b": "y"}, {"a": "x", "b": None}, {"a": None, "b": None}]
    path = gtpipe.write(tmp_path / "data", rows).destination
    opened = gtpipe.open(path)
    assert [length(path, "a"), length(path, "b"), length(opened[:2], "a"), length(opened[1:], "a")] == [2, 1, 2, 1]
    gtpipe.write(path, rows * 2, overwrite=True)
    assert length(path, "a") == 4
    monkeypatch.delattr(Runner, "count_rows")
    assert length(path, "a") == 4


def test_a_dataset_that_was_overwritten_or_replaced_is_read_anew(data):
    assert values(data) == expected(0)
    assert values(write(data, 1000, overwrite=True)) == expected(1000)
    shutil.rmtree(data)
    assert values(write(data, 2000)) == expected(2000)
    shutil.rmtree(data)
    with pytest.raises(gtpipe.GtpipeError, match="does not exist"):
        gtpipe.batches(data)


def test_a_repaired_file_is_read_anew(data):
    file = sorted(data.glob("tensors/x/*"))[0]
    content = file.read_bytes()
    file.write_bytes(bytes(len(content)))
    with pytest.raises(DataError):
        values(data)
    file.unlink()
    file.write_bytes(content)
    assert values(data) == expected(0)


def test_a_plain_dataset_is_not_kept_mapped(tmp_path):
    loader = gtpipe.batches(write(tmp_path / "plain", layout="plain"))
    source = weakref.ref(loader._loading.source)
    assert sum(batch.size for batch in loader) == ROWS
    del loader
    gc.collect()
    assert source() is None


def test_changed_settings_files_and_functions_take_effect(data, tmp_path):
    file, amounts = tmp_path / "steps.toml", np.float32([0, 0])

    def add(ops, x):
        return ops.add(x, float(amounts[0]))

    for amount in (1, 2):
        amounts[:] = amount
        file.write_text(f'[[step]]\nuse = "ops.add"\ninput = "x"\nb = {amount}')
        for pipeline in (file, adding(amounts), [{"use": add, "input": "x"}]):
            assert values(data, pipeline) == expected(amount)
    assert values(data, adding(np.float32([1, 1]))) == expected(1)


def test_loaders_run_side_by_side_and_few_pools_outlast_them(data):
    before = pool_threads()
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda _: values(data, adding(1), 8, workers=1), range(12)))
    assert results == [expected(1)] * 12
    assert len([each for each in pool_threads() - before if "worker" in each.name]) <= 2


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="There is no fork")
@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_process_does_not_wait_for_its_parents_threads(data):
    assert values(data, adding(1)) == expected(1)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(values(data, adding(1))), daemon=True)
    child.start()
    assert results.get(timeout=60) == expected(1)
    child.join()


def test_leaving_a_loop_or_dropping_a_loader_ends_its_work_at_once(data):
    before = pool_threads()
    gc.disable()
    try:
        for _ in gtpipe.batches(data, None, 1, workers=1):
            assert pool_threads() - before
            break
        for _ in range(5):
            assert next(gtpipe.batches(data, None, 1, workers=1))["number"] == [0]
        assert not pool_threads() - before
    finally:
        gc.enable()


def test_a_loop_that_takes_just_its_length_keeps_the_threads(data):
    """Lightning never asks for the batch after the last."""
    before, loader = pool_threads(), gtpipe.batches(data, workers=1)
    assert len(list(zip(range(len(loader)), loader, strict=False))) == 7
    assert pool_threads() - before


def test_everything_is_given_back_when_no_loader_runs(data, monkeypatch):
    monkeypatch.setattr(reuse, "IDLE_SECONDS", 0.01)
    before, loader = pool_threads(), gtpipe.batches(data, adding(1))
    held = [weakref.ref(each) for each in (loader._loading.source, loader._plan, loader._backend)]
    assert sum(batch.size for batch in loader) == ROWS
    del loader
    deadline = time.monotonic() + 30
    while (any(each() for each in held) or pool_threads() - before) and time.monotonic() < deadline:
        time.sleep(0.02)
        gc.collect()
    assert [each() for each in held] == [None] * 3 and not pool_threads() - before
