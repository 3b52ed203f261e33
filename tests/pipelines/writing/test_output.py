"""What a job says, and does not say, about its destination, its options and its values."""

import numpy as np
import pytest

import gtpipe
from gtpipe.errors import DataError, UsageError

ROWS = [{"x": np.ones((2, 2), np.int32)}]


@pytest.mark.parametrize(("to", "held"), [("arrow", "a dataset"), ("npz", "an export")])
def test_a_taken_destination_is_called_what_it_is(tmp_path, to, held):
    gtpipe.write(tmp_path / "out", ROWS, to=to)
    with pytest.raises(UsageError, match=f"already holds {held}"):
        gtpipe.write(tmp_path / "out", ROWS)


def test_a_layout_for_an_export_is_warned_of(tmp_path):
    with pytest.warns(gtpipe.GtpipeWarning, match="`layout=` means nothing to `to='npz'`"):
        assert gtpipe.write(tmp_path / "out", ROWS, to="npz", layout="plain", overwrite=True).written == 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_signalling_nans_raise_no_numpy_warning(tmp_path):
    single = np.full((4, 4), 0x7F80_0001, np.uint32).view(np.float32)
    double = np.full((4, 4), 0x7FF0_0000_0000_0001, np.uint64).view(np.float64)
    double[0, 0] = 0.1
    gtpipe.write(tmp_path / "out", [{"single": single, "double": double}], kinds={"single": "map", "double": "map"})
    assert gtpipe.open(tmp_path / "out")[0]["single"].numpy().tobytes() == single.tobytes()
    with pytest.raises(DataError, match=r"holds 0\.1,"):
        next(gtpipe.batches(tmp_path / "out", [{"use": "flip"}], columns="double"))
