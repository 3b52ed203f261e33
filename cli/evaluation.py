"""Printing the result of `evaluate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from gtpipe.cli.terminal import out
from gtpipe.cli.views import counted, print_notes, print_table

_MOST_ROWS = 40
_TITLES = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "ar": "AR", "miou": "mIoU", "abs_rel": "AbsRel", "rmse": "RMSE"}
_LINES = (
    ("ap", "ap50", "ap75", "ar", "miou", "pixel_accuracy", "abs_rel", "delta1", "rmse"),
    ("ap_small", "ap_medium", "ap_large"),
)


def _title(name: str) -> str:
    return _TITLES.get(name) or name.replace("ap_", "AP ").replace("_", " ")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def evaluation(found: Mapping[str, Any]) -> None:
    """Print what `Evaluation.to_json` gives."""
    print_notes(found["notes"])
    _summary(found["summary"])
    for field, buckets in found.get("by", {}).items():
        _buckets(field, buckets, found["metric"])
    if "causes" in found:
        _classes(found["summary"])
        _causes(found["causes"], found["metric"], "objects" if "objects" in found["summary"] else "captures")


def _summary(summary: Mapping[str, Any]) -> None:
    counts = [
        counted(summary[f"{noun}s"], noun) for noun in ("capture", "object", "prediction") if f"{noun}s" in summary
    ]
    out.print(f"Scored {summary['task']}: {', '.join(counts)}.", soft_wrap=True)
    for names in _LINES:
        if figures := [f"{_title(name)} {_figure(summary[name])}" for name in names if name in summary]:
            out.print("   ".join(figures), soft_wrap=True)
    if "recall" in summary:
        overlap = "OKS" if summary["task"] == "keypoints" else "IoU"
        out.print(
            f"At an {overlap} of {summary['iou']:g} and scores from {summary['min_score']:.3g}: "
            f"recall {_figure(summary['recall'])}, precision {_figure(summary['precision'])}.",
            soft_wrap=True,
        )


def _classes(summary: Mapping[str, Any]) -> None:
    if len(classes := summary.get("classes", {})) > 1:
        worst = sorted(classes, key=classes.get)
        out.print()
        print_table(
            ["class", "AP" if "ap" in summary else "IoU"],
            [(each, _figure(classes[each])) for each in worst[:_MOST_ROWS]],
        )
        _rest(len(worst))


def _buckets(field: str, buckets: Sequence[Mapping[str, Any]], metric: str) -> None:
    counts, figures = (
        [name for name in names if buckets and name in buckets[0]]
        for names in (("objects", "captures"), (metric, "delta1", "ap"))
    )

    def cell(bucket: Mapping[str, Any], name: str) -> str:
        low, high = bucket.get(f"{name}_low"), bucket.get(f"{name}_high")
        return _figure(bucket[name]) + ("" if low is None else f" ({low:.2f} to {high:.2f})")

    out.print()
    print_table(
        [field, *counts, *map(_title, figures)],
        (
            [each["bucket"], *(f"{each[name]:,}" for name in counts), *(cell(each, name) for name in figures)]
            for each in buckets[:_MOST_ROWS]
        ),
    )
    _rest(len(buckets))


def _rest(rows: int) -> None:
    if rows > _MOST_ROWS:
        out.print(f"... and {rows - _MOST_ROWS:,} more, which --json lists.")


def _causes(causes: Sequence[Mapping[str, Any]], metric: str, items: str) -> None:
    if not causes:
        out.print("\nNo field explains the misses beyond chance. --by FIELD shows the results by one.", soft_wrap=True)
        return
    out.print("\nThe misses are best explained by:")
    print_table(
        ["cause", items, _title(metric), "elsewhere", "explains"],
        (
            [
                each["condition"],
                f"{each['count']:,}",
                _figure(each["inside"]),
                _figure(each["outside"]),
                f"{each['explained']:.0%}",
            ]
            for each in causes
        ),
    )
    for each in causes:
        if each["alike"]:
            out.print(f"Nearly the same as {each['condition']}: {'; '.join(each['alike'])}.", soft_wrap=True)
