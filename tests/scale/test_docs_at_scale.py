"""The pages whose examples need a bucket or a Ray cluster, run as they are printed."""

import re

import pytest
from doc_examples import PAGES, blocks_of, needs_services, run_blocks


@pytest.mark.parametrize("page", [page for page in PAGES if needs_services(page)])
def test_the_examples_run(page, s3, sample, tmp_path, monkeypatch, request):
    blocks = blocks_of(page)
    code = "".join(block.code for block in blocks)
    urls = set(re.findall(r"s3://[\w/-]+", code))
    for url in urls:
        if "/renders/" in url:
            s3.upload(sample, url)
    if "--ray-address" in code:
        monkeypatch.setenv("RAY_ADDRESS", request.getfixturevalue("cluster").address)
    run_blocks(blocks, tmp_path)
    assert all(s3.keys(url) for url in urls)
