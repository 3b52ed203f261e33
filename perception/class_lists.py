"""Reading the list of classes that `--classes` and `classes=` give."""

import os
from collections.abc import Mapping, Sequence

ClassesLike = str | os.PathLike[str] | Sequence[str] | Mapping[int, str]
"""Names in order, "a,b,c", or the path of a text file, a data.yaml, a COCO file or an earlier export."""
