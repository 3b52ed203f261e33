"""COCO, YOLO, VOC and photos read from a bucket as they do from a disk."""

import pytest
from rows import rows_of

import gtpipe


@pytest.mark.parametrize(("to", "part"), [("coco", ""), ("yolo-seg", "/data.yaml"), ("voc", ""), ("coco", "/images")])
def test_it_has_the_rows_that_the_disk_has(s3, bucket, sample, tmp_path, to, part):
    out = gtpipe.convert(sample, tmp_path / "out", to=to).destination
    assert rows_of(s3.upload(out, f"{bucket}/out") + part) == rows_of(f"{out}{part}")
