"""What `--overwrite` must not lose in a bucket."""

import json
import time

import numpy as np
import pytest

import gtpipe
from gtpipe.errors import DestinationExistsError

ROWS = [{"n": np.int32([7])}]


def first_array(s3, bucket):
    return next(f"{bucket}/{key}" for key in s3.keys(bucket) if key.endswith(".npz"))


@pytest.mark.parametrize("to", ["arrow", "npz"])
def test_an_edited_object_is_not_deleted_but_a_trainers_cache_is(s3, bucket, to):
    gtpipe.write(bucket, ROWS, to="npz")
    url = first_array(s3, bucket)
    written = s3.get(url)
    s3.put(url, written[::-1])
    with pytest.raises(DestinationExistsError, match="edited since"):
        gtpipe.write(bucket, ROWS, to=to, overwrite=True)
    assert s3.get(url) == written[::-1]
    s3.put(url, written)
    s3.put(f"{bucket}/labels/train.cache", b"stale")
    gtpipe.write(bucket, ROWS, to=to, overwrite=True)
    assert "labels/train.cache" not in s3.keys(bucket)


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_export_listed_without_checksums_is_judged_by_its_times(s3, bucket, is_edited):
    gtpipe.write(bucket, ROWS, to="npz")
    lines = s3.get(listing := f"{bucket}/.gtpipe-export").splitlines()
    s3.put(listing, "".join(json.dumps(json.loads(line)[0]) + "\n" for line in lines).encode())
    if is_edited:
        time.sleep(1.1)  # the store's times are whole seconds
        s3.put(first_array(s3, bucket), b"corrected")
        with pytest.raises(DestinationExistsError, match="edited since"):
            gtpipe.write(bucket, ROWS, to="npz", overwrite=True)
    else:
        assert gtpipe.write(bucket, ROWS, to="npz", overwrite=True).written == 1


@pytest.mark.parametrize("old", ["arrow", "npz"])
@pytest.mark.parametrize("new", ["arrow", "npz"])
def test_an_empty_result_replaces_nothing(s3, bucket, stored, old, new):
    gtpipe.write(bucket, ROWS, to=old)
    before, nothing = s3.keys(bucket), [{"use": "filter_frames", "min_objects": 99}]
    with pytest.warns(gtpipe.GtpipeWarning), pytest.raises(DestinationExistsError, match="no rows"):
        gtpipe.process(stored, bucket, nothing, to=new, overwrite=True, backend="cpu")
    assert s3.keys(bucket) == before
