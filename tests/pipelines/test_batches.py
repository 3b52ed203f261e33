import threading

import numpy as np
import pytest
from rows import rows_in, rows_of

import gtpipe

KEYS = ["sequence", "step", "sensor"]


def keys(stored, **options):
    return [tuple(row.values()) for row in rows_in(gtpipe.batches(stored, columns=KEYS, **options))]


def test_without_a_pipeline_batches_hold_the_datasets_rows(stored, backend):
    columns = ["run", *KEYS, "rgb", "normal", "boxes3d", "camera"]
    batches = gtpipe.batches(stored, batch_size=3, columns=columns, backend=backend)
    assert (len(batches), [batch.size for batch in batches], batches.backend) == (3, [3, 3, 2], backend)
    assert rows_in(batches) == [{name: row[name] for name in columns} for row in rows_of(stored)]


def test_the_order_depends_on_seed_and_epoch_alone(stored):
    shuffled = keys(stored, shuffle=True, seed=1)
    assert sorted(shuffled) == keys(stored) != shuffled
    assert keys(stored, shuffle=True, seed=1, batch_size=3, workers=1) == shuffled
    assert keys(stored, shuffle=True, seed=2) != shuffled != keys(stored, shuffle=True, seed=1, epoch=1)


def test_ranks_get_equal_shares_that_do_not_overlap(stored):
    shares = [keys(stored, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert [len(share) for share in shares] == [2, 2, 2]
    assert len({key for share in shares for key in share}) == 6


def test_drop_last_and_slices(stored):
    assert keys(stored, batch_size=3, drop_last=True) == keys(stored)[:6]
    assert keys(gtpipe.open(stored)[1::3]) == keys(stored)[1::3]


def test_a_batch_stays_valid_while_it_is_held(stored, feed, backend):
    one_at_a_time = rows_in(gtpipe.batches(stored, feed, 1, backend=backend))
    held = list(gtpipe.batches(stored, feed, 1, backend=backend))
    list(gtpipe.batches(stored, feed, 1, backend=backend, shuffle=True))
    assert rows_in(held) == one_at_a_time


def test_null_cells_are_zeros_and_are_reported(stored, backend):
    with pytest.warns(gtpipe.GtpipeWarning, match="Some captures have no 'depth'"):
        (batch,) = gtpipe.batches(stored, columns=["depth", "sensor"], backend=backend)
    assert batch.present("depth").tolist() == [sensor == "camera" for sensor in batch["sensor"]]
    assert batch["depth"].numpy().any(axis=(1, 2)).tolist() == batch.present("depth").tolist()


def test_torch_takes_a_batch_with_no_copy(stored, feed, backend):
    torch = pytest.importorskip("torch")
    image = next(gtpipe.batches(stored, feed, 2, backend=backend))["image"]
    tensor = torch.from_dlpack(image)
    assert tensor.is_cuda == (backend == "gpu")
    tensor.fill_(7)
    assert np.unique(image.numpy()).tolist() == [7]


def test_leaving_the_loop_ends_its_threads(stored, feed):
    before = set(threading.enumerate())
    for _ in gtpipe.batches(stored, feed, 1):
        assert set(threading.enumerate()) - before
        break
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "'batch_size' must be at least 1"),
        ({"rank": 2, "world_size": 2}, "'rank' must be at most 1"),
        ({"columns": ["rbg"]}, "Did you mean 'rgb'"),
        ({"backend": "gpus"}, "gpu"),
        ({"workers": "many"}, "'workers'"),
    ],
)
def test_bad_arguments_fail_at_the_call(stored, options, words):
    with pytest.raises(gtpipe.GtpipeError, match=words):
        gtpipe.batches(stored, **options)
