"""How a batch shows itself in a notebook."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from scenes import ODD_LABELS, stripes, written

import gtpipe

NORMALIZE = {"use": "normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def images_in(shown):
    encoded = re.findall(r'base64,(.*?)"', shown._repr_html_())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))), float) for each in encoded]


@pytest.mark.parametrize("library", ["gtpipe", "gtpipe.torch"])
def test_a_normalized_batch_looks_as_its_captures_do(stored, backend, library):
    batches, data = pytest.importorskip(library).batches, gtpipe.open(stored, columns=["rgb", "boxes2d", "instance"])
    batch = next(batches(data[:2], [NORMALIZE], backend=backend))
    assert tuple(batch["rgb"].shape)[:2] == (2, 3) and str(tuple(batch["rgb"].shape)) in batch._repr_html_()
    np.testing.assert_array_equal(images_in(batch), images_in(data[:2]))
    assert np.abs(images_in(batch)[0] - images_in(gtpipe.open(stored, columns=["rgb"])[:1])[0]).max() > 100


def test_names_stay_text_and_a_missing_tensor_is_no_error(tmp_path):
    captures = [stripes(ODD_LABELS) | {"<i>": 1, "instance": None}, *[stripes(ODD_LABELS)] * 9]
    page = next(gtpipe.batches(written(tmp_path / "data", captures, ODD_LABELS)))._repr_html_()
    assert page.count("<img ") == 8 and "&lt;b&gt;" in page and not re.search("<b>|<i>|</script>", page)
    assert "<img" not in next(gtpipe.batches(tmp_path / "data", columns="boxes2d"))._repr_html_()
