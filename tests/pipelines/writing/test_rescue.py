"""What `on_error="skip"` saves of a dataset whose tensor file has the wrong size."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import gtpipe
from gtpipe.errors import DataError


@pytest.mark.parametrize("layout", ["packed", "compact", "plain"])
def test_the_intact_cells_of_a_cut_file_are_rescued(tmp_path, layout):
    images = np.random.default_rng(0).integers(0, 256, (6, 70, 300, 3), np.uint8)
    source = gtpipe.write(tmp_path / "source", ({"rgb": each} for each in images), layout=layout).destination
    [file], [captures] = source.rglob("*.arrow"), source.rglob("*.parquet")
    content, fifth = file.read_bytes(), pq.read_table(captures).columns[-1][4].as_py()
    for left, count in (content[:-1], 6), (content + b"0", 6), (content[: fifth["offset"] + fifth["length"] - 1], 4):
        file.write_bytes(left)
        result = gtpipe.convert(source, tmp_path / "saved", on_error="skip", overwrite=True)
        np.testing.assert_array_equal([row["rgb"].numpy() for row in gtpipe.open(result.destination)], images[:count])
        assert ["past the end of the file" in each.reason for each in result.skipped] == [True] * (6 - count)
        with pytest.raises(DataError, match="were written"):
            gtpipe.open(source)[0]["rgb"].numpy()
        assert f"it has {len(left):,} bytes" in str(gtpipe.validate(source).findings)
