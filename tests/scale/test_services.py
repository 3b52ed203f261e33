"""What gtpipe assumes of an S3 server, and the tests of the proxy."""

import pytest
from faulty_proxy import BUSY, CUT, DROP, LOSE
from obstore.exceptions import AlreadyExistsError, GenericError
from obstore.store import from_url


def test_a_conditional_put_never_replaces_an_object(s3, bucket):
    store = from_url(bucket)
    store.put("a", b"first", mode="create")
    with pytest.raises(AlreadyExistsError):
        store.put("a", b"second", mode="create")
    assert s3.get(f"{bucket}/a") == b"first"


@pytest.mark.parametrize(("fault", "arrives"), [(DROP, False), (BUSY, False), (CUT, True), (LOSE, True)])
def test_each_fault_fails_a_request(s3, bucket, proxy, fault, arrives):
    proxy.rule = lambda request: fault
    with pytest.raises(GenericError):
        from_url(bucket, retry_config={"max_retries": 0}).put("a", b"content")
    assert s3.keys(bucket) == ["a"] * arrives
