"""Reading a pipeline: from a TOML file, or from the same structure in Python."""

import dataclasses
import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, ArgumentTypeError, MissingPathError, PipelineError, UsageError
from gtpipe.perception.io.locations import as_location, local_path
from gtpipe.perception.labels.class_lists import ClassesLike, read_classes
from gtpipe.pipelines.steps import step_of
from gtpipe.pipelines.steps.declaration import Step, known_settings, plain
from gtpipe.pipelines.steps.labels import with_pinned_classes

PipelineLike = str | os.PathLike[str] | Mapping[str, Any] | Step | Sequence[Mapping[str, Any] | Step]

MAX_FILE_BYTES = 16 * 1024 * 1024
MAX_STEPS = 1000
_TYPING = "A string needs straight quotes, as in 'rgb'. Spaces copied from a web page may need typing again."


@dataclass(frozen=True)
class Pipeline:
    """Steps, and the columns to keep."""

    steps: Sequence[Step] = ()
    keep: Sequence[str] | None = None
    origin: str = "pipeline"

    @property
    def all_steps(self) -> list[Step]:
        """The steps, and those inside them."""
        return [part for step in self.steps for part in step.parts()]

    @contextmanager
    def blaming(self, place: str | None) -> Iterator[None]:
        """Turn a UsageError into a PipelineError that names the file and the place in it."""
        try:
            yield
        except UsageError as error:
            raise PipelineError(f"{self.origin}{f', {place}' if place else ''}: {error}") from error.__cause__

    def to_json(self) -> dict[str, Any]:
        """The pipeline as a dataset's provenance records it."""
        return {"keep": self.keep, "step": plain(list(self.steps))}


def load_pipeline(pipeline: PipelineLike | None, classes: ClassesLike | None = None) -> Pipeline:
    """Read a pipeline and check its settings. With `classes`, a last step gives the classes those numbers."""
    loaded = _load(pipeline)
    if classes is None:
        return loaded
    return dataclasses.replace(loaded, steps=with_pinned_classes(loaded.steps, read_classes(classes)))


def _load(pipeline: PipelineLike | None) -> Pipeline:
    if pipeline is None:
        return Pipeline()
    if isinstance(pipeline, str | os.PathLike):
        location = as_location(pipeline, "pipeline")
        if (path := local_path(location)) is None:
            raise ArgumentError(f"{location} is in a bucket, but a pipeline file must be on this machine. Download it.")
        return _parse(_read(path), str(path), path.parent, "a table that starts with [[step]]")
    if isinstance(pipeline, Mapping | Sequence | Step):
        document = pipeline if isinstance(pipeline, Mapping) else {"step": pipeline}
        return _parse(document, "pipeline", Path(), "a dict that is in a list of steps")
    raise ArgumentTypeError(f"A pipeline is a file's path, a dict or a list of steps, not {pipeline!r:.80}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise PipelineError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MiB that a pipeline may be.")
        if not (document := tomllib.loads(content.decode(json.detect_encoding(content)))):
            raise PipelineError(f"{path} is empty. It needs a [[step]], or 'keep'.")
        return document
    except FileNotFoundError:
        raise MissingPathError(f"The pipeline file {path} does not exist.") from None
    except OSError as error:
        raise PipelineError(f"{path} cannot be read: {error.strerror}. Give a TOML file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PipelineError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise PipelineError(f"{path} nests lists or tables too deeply.") from None
    except PipelineError:
        raise
    except ValueError as error:
        raise PipelineError(f"{path} is not valid TOML: {error}. {_TYPING}") from None


def _parse(document: Mapping[str, Any], origin: str, folder: Path, step_form: str) -> Pipeline:
    with Pipeline(origin=origin).blaming(None):
        document = known_settings(document, ["keep", "step"])
        keep = coerce("keep", document.get("keep"), Sequence[str] | str | None)
        tables = document.get("step", [])
        tables = [tables] if isinstance(tables, Mapping | Step) else tables
        if not isinstance(tables, Sequence) or not all(isinstance(table, Mapping | Step) for table in tables):
            uncalled = (each for each in tables if isinstance(each, type)) if isinstance(tables, Sequence) else ()
            hint = "".join(f" Write {each.__name__}(), with the brackets." for each in uncalled)
            raise PipelineError(f"Each step is {step_form} and has a setting 'use'.{hint}")
        if len(tables) > MAX_STEPS:
            raise PipelineError(f"It has {len(tables):,} steps, and the limit is {MAX_STEPS:,}.")
    try:
        steps = [step_of(table, folder, f"step {number}") for number, table in enumerate(tables, start=1)]
    except PipelineError as error:
        raise PipelineError(f"{origin}, {error}") from error.__cause__
    except RecursionError:
        raise PipelineError(f"{origin} nests steps too deeply.") from None
    return Pipeline(steps, [keep] if isinstance(keep, str) else keep, origin)
