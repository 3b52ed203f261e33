import numpy as np
import pytest

import gtpipe
from gtpipe.errors import DataError, PipelineError


def column(stored, name, steps=None, backend="cpu"):
    return next(gtpipe.batches(gtpipe.open(stored)[::2], steps, backend=backend, columns=name))[name].numpy()


def cast(name, to, **more):
    return {"use": "cast", "input": name, "to": to, **more}


@pytest.mark.parametrize(
    ("name", "to", "dtype"),
    [
        ("rgb", "float", np.float32),
        ("semantic", "Byte", np.uint8),
        ("instance", "long", np.int64),
        ("instance", "bool", np.bool_),
        ("depth", "double", np.float64),
        ("depth", "int", np.int32),
    ],
)
def test_cast_is_numpys(stored, backend, name, to, dtype):
    result = column(stored, name, [cast(name, to)], backend)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, column(stored, name).astype(dtype))


def test_a_value_that_does_not_fit_stops_the_run_unless_clipped(stored, backend):
    with pytest.raises(DataError, match=r"sequence 0.*outside 0 to 255.*clip = true"):
        column(stored, "position", [cast("position", "byte")], backend)
    clipped = column(stored, "position", [cast("position", "byte", clip=True)], backend)
    np.testing.assert_array_equal(clipped, column(stored, "position").clip(0, 255).astype(np.uint8))


def test_normalize_has_defaults_and_keeps_its_input_when_given_an_output(stored, backend):
    steps = [{"use": "normalize", "output": "image"}]
    expected = column(stored, "rgb", steps).transpose(0, 3, 1, 2) / 255
    np.testing.assert_allclose(column(stored, "image", steps, backend), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"mean": 127.5}, "mean = 0.5."),
        ({"mean": 127.5, "std": 0.25}, "mean = 0.5."),
        ({"mean": 0.5, "std": 51}, "std = 0.2."),
        ({"mean": [127.5, 51, 0], "std": 51}, "mean = [0.5, 0.2, 0.0] and std = 0.2."),
    ],
)
def test_normalize_advises_dividing_only_what_is_given_in_levels(stored, settings, advice):
    with pytest.raises(PipelineError) as raised:
        gtpipe.batches(stored, [{"use": "normalize", **settings}])
    assert str(raised.value).endswith(f"divide them by 255: {advice}")
