"""Printing what `info` found in a model."""

from collections.abc import Mapping
from typing import Any

from gtpipe.cli.terminal import notice, out


def _counts(counts: Mapping[str, int], separator: str = ", ") -> str:
    return separator.join(f"{what} ({count:,})" for what, count in counts.items())


def model_info(facts: Mapping[str, Any]) -> None:
    """Print a model's inputs, outputs and operators, and what gtpipe and Unity would make of them."""
    made_by = f", from {facts['producer']}" if facts["producer"] else ""
    lines = [f"{facts['path']}: ONNX opset {facts['opset']}{made_by}, {facts['weights']:,} weights"]
    for role in ("input", "output"):
        for tensor in facts[f"{role}s"]:
            dims = ["..."] if tensor["shape"] is None else ["?" if dim is None else str(dim) for dim in tensor["shape"]]
            lines.append(f"{role} {tensor['name']}: {tensor['type']} ({', '.join(dims)})")
    lines += [f"operators: {_counts(facts['operators'])}", ""]
    missing, unity = _counts(facts["unsupported"], "; "), facts["unity"]
    lines.append(f"gtpipe refuses it, for: {missing}." if missing else "gtpipe supports all that it uses.")
    if unity["dropped"]:
        lines.append(f"Unity's Sentis 1.2 would drop: {_counts(unity['dropped'])}.")
    if unity["different"]:
        lines.append(f"Unity's Sentis 1.2 would compute differently: {_counts(unity['different'], '; ')}.")
    if not (unity["dropped"] or unity["different"]):
        lines.append("Unity's Sentis 1.2 has all its operators and attributes.")
    if not unity["knows_opset"]:
        lines.append("Unity promises only opsets 7 to 15.")
    out.print("\n".join(lines), soft_wrap=True)
    for warning in facts["warnings"]:
        notice("warning", "yellow", warning)
