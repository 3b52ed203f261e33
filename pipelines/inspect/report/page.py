"""`report`: gathering the content, and putting it in the page."""

import base64
import functools
import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from gtpipe._arguments import coerce
from gtpipe._version import __version__
from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, StorageError, suggest
from gtpipe.perception.dataset import Dataset, SourceLike, find_sources
from gtpipe.perception.io.locations import PathLike, real
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.distributed_map import OrderedMap
from gtpipe.perception.readers.common.sources import Sources
from gtpipe.perception.views.metadata import metric_values
from gtpipe.perception.views.subset import Subset
from gtpipe.perception.views.where import matching
from gtpipe.pipelines.inspect.evaluation.api import evaluate_on
from gtpipe.pipelines.inspect.evaluation.options import PredictionsLike, ScoringOptions
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import Json, Statistics, charts, short
from gtpipe.pipelines.inspect.report.colors import color_charts
from gtpipe.pipelines.inspect.report.predictions import evaluation_content
from gtpipe.pipelines.inspect.report.randomizers import randomizer_charts
from gtpipe.pipelines.inspect.report.sides import LONGEST_MESSAGE, Reader, Side
from gtpipe.pipelines.inspect.validation import Finding, Validation
from gtpipe.pipelines.inspect.validation.validator import validate_on
from gtpipe.pipelines.plan.pipeline import Pipeline, PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.processes import ProcessPool
from gtpipe.pipelines.runtime.resources import captures_at_once, worker_count
from gtpipe.pipelines.runtime.runner import bytes_per_capture
from gtpipe.pipelines.runtime.threads import ThreadPool

_GALLERY_BYTES = 3_500_000
_MOST_FRAMES = 48
_MOST_EXAMPLES = 20
_SAMPLES = 4
_LONGEST_NAME = 40


def report(
    src: SourceLike,
    out: PathLike,
    pipeline: PipelineLike | None = None,
    *,
    against: SourceLike | None = None,
    predictions: "PredictionsLike | None" = None,
    where: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
    images: PathLike | None = None,
    **scoring: Any,
) -> Path | str:
    """Write one HTML file with charts of a source, the findings of `validate`, and a gallery. It works offline.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged.
        out: The file to write. Its name ends in `.html`.
        pipeline: Steps to run on the CPU. Each chart and capture is then shown before and after them.
        against: Another source, such as real photos, whose classes, sizes, positions and colours are shown beside
            those of `src`. It is taken as it is, without the pipeline, and is not validated.
        predictions: A model's predictions for `src` as it is, in any form that `evaluate` takes. The report then
            shows their scores, the causes of the misses, the confusion of classes, and the worst captures.
        where: An SQL condition, as for `Dataset.where`. Of `src`, only the captures for which it is true are shown.
        seed: For random steps.
        overwrite: Whether to replace a file that is no report. A file of a run or a dataset is never replaced.
        workers: The number of processes, or of threads for a small source. By default, one for each core.
        progress: Called with what is being done, how many items are done, and how many there are.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.
        scoring: The options of `evaluate` for the predictions, from `export` to `align`.

    Returns:
        The path or URL of the file.

    Raises:
        UsageError: An argument is wrong, the pipeline does not fit the source, or `out` may not be replaced.
        DataError: A path holds nothing that gtpipe can read. A damaged capture is only a finding.
        StorageError: `out` cannot be written.
    """
    sources, options = find_sources(src, images), _scoring_options(predictions, scoring)
    others = None if against is None else find_sources(against)
    file = OwnFile(out, "report", overwrite, [*sources.roots, *(others.roots if others else ())])
    own_name, other_name = _side_names(sources, others) if others else ("", "")
    steps = {own_name: Pipeline()} if pipeline is None else {"before": Pipeline(), "after": load_pipeline(pipeline)}
    seed, workers = coerce("seed", seed, int), worker_count(workers)
    processes = ProcessPool(workers)
    with processes.lent():
        (subset,) = matching([sources.open(skip_damaged=True, progress=progress)], where)
        evaluation = (
            None
            if predictions is None
            else evaluate_on(subset, predictions, options, Workers(workers, progress, skips_damage=True))
        )
        source, sides = subset.source, {name: Side(subset, each, seed) for name, each in steps.items()}
        other = others and Side(others.open(skip_damaged=True, progress=progress), Pipeline(), seed)
        compared = sides | ({other_name: other} if other else {})
        validation = validate_on(find_sources(Dataset(subset)), processes, workers, progress)
        with ThreadPool(1, captures_at_once(workers, bytes_per_capture(source.schema))) as pool:
            # On the worker processes if validating has started them, and else on threads.
            ordered_map = functools.partial(processes.map_anywhere, here=pool.ahead)
            for side in compared.values():
                side.count(ordered_map, progress)
            findings = [*validation.findings, *(sides["after"].failures if "after" in sides else ())]
            frames = _frames(source, sides, findings, ordered_map)
            comparison = other and _comparison(compared, other, ordered_map)
    content = {
        "title": short(_title(sources)),
        "pipeline": None if pipeline is None else short(", ".join(each.name for each in steps["after"].steps), 1000),
        "version": __version__,
        "totals": [_totals(name, side.statistics) for name, side in compared.items()],
        **charts({name: side.statistics for name, side in compared.items()}, is_against=bool(other)),
        "against": comparison,
        "evaluation": evaluation and evaluation_content(evaluation),
        "randomizers": _randomizers(subset),
        "findings": _findings(validation, findings),
        "frames": frames,
    }
    return file.write(_page(content))


def _scoring_options(predictions: object, scoring: Mapping[str, Any]) -> ScoringOptions:
    defaults = vars(ScoringOptions())
    for name, value in scoring.items():
        if name not in defaults:
            known = [*inspect.signature(report).parameters, *defaults]
            raise ArgumentTypeError(f"report() has no option '{name}'. {suggest(name, known)}")
        if predictions is None and value != defaults[name]:
            raise ArgumentError(f"`{name}=` is for scoring predictions. Give those too, or leave it out.")
    return ScoringOptions(**scoring)


def _title(sources: Sources) -> str:
    return ", ".join(real(each).name for each in sources.roots)


def _side_names(own: Sources, other: Sources) -> tuple[str, str]:
    """Name two sources by their folders, unless those do not tell them apart, as for two parts of one dataset."""
    names = short(_title(own), _LONGEST_NAME), short(_title(other), _LONGEST_NAME)
    return names if len(set(names) - {"", "before", "after"}) == 2 else ("source", "against")


def _comparison(sides: Mapping[str, Side], other: Side, ordered_map: OrderedMap) -> Json:
    """What a report has only with `against`: the colours, and a few captures of each side."""
    samples = []
    for name, side in sides.items():
        rows = gallery.spread(len(side.whole.source), _SAMPLES) if _can_be_drawn(side.whole.source) else []
        samples.append({"name": name, "views": list(ordered_map(side.whole.view, rows))})
    return {
        "leftOut": len(other.whole.source.skipped) + len(other.failures),
        "colors": color_charts({name: side.colors(ordered_map) for name, side in sides.items()}),
        "samples": samples,
    }


def _randomizers(subset: Subset) -> Json:
    classes = {name for column in subset.whole.schema.values() for name in column.labels.values()}
    try:
        return randomizer_charts(metric_values(subset), classes)
    except (DataError, StorageError) as error:  # the rest of the report is still worth having
        return {"problem": short(RelativePaths(subset.whole.roots)(str(error)), LONGEST_MESSAGE)}


def _can_be_drawn(source: Source) -> bool:
    return any(column.dims or column.kind == kinds.CAMERA for column in source.schema.values())


def _totals(name: str, statistics: Statistics) -> Json:
    counts = {
        "objects": statistics.object_count,
        "classes": len({name for each in statistics.objects for name, count in each.classes.items() if count}),
        "empty captures": statistics.empty_captures,
    }
    return {
        "name": name,
        "captures": statistics.captures,
        **(counts if statistics.objects else dict.fromkeys(counts)),
        "splits": [[short(split), count] for split, count in statistics.splits.most_common(_MOST_EXAMPLES)],
    }


def _frames(
    source: Source, sides: Mapping[str, Side], findings: Sequence[Finding], ordered_map: OrderedMap
) -> list[Json]:
    """The gallery's captures: as many of the chosen rows as fit in its size."""
    if not _can_be_drawn(source):
        return []
    rows = gallery.chosen_rows(len(source), _MOST_FRAMES, findings, next(iter(sides.values())).statistics)
    of_row: dict[int | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        of_row[finding.row].append(finding)

    def frame(row: int, views: list[Json]) -> Json:
        try:
            title = short(str(source.read([row], []).key(0)))
        except (DataError, StorageError):
            title = "unreadable"
        return {
            "row": row,
            "title": title,
            "checks": sorted({finding.check for finding in of_row[row]}),
            "findings": [_message(finding) for finding in of_row[row][:_MOST_EXAMPLES]],
            "views": views,
        }

    frames: list[Json] = []
    room = _GALLERY_BYTES
    views_of = functools.partial(_views, {name: side.whole for name, side in sides.items()})
    for each in map(frame, rows, ordered_map(views_of, rows)):
        room -= len(_script_text(each))
        if room < 0 and frames:
            break
        frames.append(each)
    return sorted(frames, key=lambda each: each["row"])


def _views(readers: Mapping[str, Reader], row: int) -> list[Json]:
    return [{"name": name, **reader.view(row)} for name, reader in readers.items()]


def _message(finding: Finding) -> str:
    instance = None if finding.instance_id is None else f"object {finding.instance_id}"
    place = ", ".join(filter(None, [finding.column, instance]))
    return short(f"{place}: {finding.message}" if place else finding.message, LONGEST_MESSAGE)


def _findings(validation: Validation, findings: Iterable[Finding]) -> Json:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.check].append(finding)

    def examples(group: list[Finding]) -> list[Any]:
        return [[each.capture and short(str(each.capture)), _message(each)] for each in group[:_MOST_EXAMPLES]]

    return {
        "errors": validation.errors + len(groups.get(("error", "pipeline"), ())),
        "notes": validation.notes + len(groups.get(("note", "pipeline"), ())),
        "captures": validation.captures,
        "coverage": [[each.check, each.captures, each.needs] for each in validation.coverage],
        "groups": [
            {"severity": severity, "check": check, "count": len(group), "examples": examples(group)}
            for (severity, check), group in sorted(groups.items())
        ],
    }


def _script_text(content: Json) -> str:
    """Encode the content as JSON that cannot end the script element that it stands in."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _page(content: Json) -> bytes:
    """Fill in the page. It lets no script run but its own, and makes no request."""
    frame, style, script = (
        (resources.files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return frame.format(style=style, script=script, digest=digest, content=_script_text(content)).encode()
