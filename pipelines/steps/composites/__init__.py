"""Steps that make one image of several: a photo behind the objects, pasted objects, and mosaics."""

from gtpipe.pipelines.steps.composites.background import Background
from gtpipe.pipelines.steps.composites.copy_paste import CopyPaste
from gtpipe.pipelines.steps.composites.mosaic import Mosaic

__all__ = ["Background", "CopyPaste", "Mosaic"]
