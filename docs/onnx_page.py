"""Writes reference/onnx.md from the table of operators, and from what the loader refuses in ONNX's own test cases."""

import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from gtpipe.sentis.models import unity
from gtpipe.sentis.models.operators import OPERATORS

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from onnx_cases import CANCELLING, refusals

PAGE = Path(__file__).parent / "reference" / "onnx.md"

TEXT = """\
# ONNX operators

<!-- `make docs` writes this page from sentis/models/operators and ONNX's test cases. -->

[`ModelLoader`](models.md) either honours every input, output and attribute of a node, or refuses the model.
`gtpipe info m.onnx` says which.

ONNX {version} has {total:,} test cases for its operators. The loader accepts {accepted:,} of them. The others have
something that this page lists as refused. Those that it accepts pass at ONNX's tolerances, with two exceptions:

- {cancelling} cases subtract nearly equal numbers, and expect more digits than float32 has left. They are held to 1e-6.
- One expects `AveragePool` to count what `ceil_mode` adds as padding. gtpipe does not, like PyTorch and onnxruntime.

## Supported

{supported}

Of these, Unity's Sentis 1.2 lacks {beyond_unity}.

## Refused in part

Integers of 8 and 16 bits may be cast, moved, compared and chosen among, but not computed with. Smaller integers and
floats, bfloat16, uint32, uint64, strings, sequences and optionals are refused everywhere. ONNX's cases also show these:

| Operator | Refused |
|---|---|
{partly}

## Refused

{refused}

So is every operator of another domain, such as `com.microsoft`, and every function that a model defines.
"""
_TYPES = "bool", "float32", "int32", "int64"


def _paragraph(names: set[str]) -> str:
    return textwrap.fill(", ".join(sorted(names, key=str.casefold)) + ".", 130)


def page() -> str:
    """Return the page's Markdown."""
    partly = defaultdict(list)
    for reason in sorted({reason for reasons in refusals().values() for reason in reasons}):
        name, _, rest = reason.partition(" ")
        if name in OPERATORS and (rest.startswith("with") or rest.removeprefix("on ") in _TYPES):
            partly[name].append(rest)
    defined = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    return TEXT.format(
        version=onnx.__version__,
        total=len(refusals()),
        accepted=sum(not reasons for reasons in refusals().values()),
        cancelling=sum(bool(CANCELLING.fullmatch(name)) for name, reasons in refusals().items() if not reasons),
        supported=_paragraph({*OPERATORS, "Constant"}),
        beyond_unity=", ".join(sorted(OPERATORS.keys() - unity.OPERATORS)),
        partly="\n".join(f"| {name} | {'; '.join(ways)} |" for name, ways in partly.items()),
        refused=_paragraph(defined - {*OPERATORS, "Constant"}),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8", newline="\n")
