"""Checks of a capture's files as such: that they are there, have the right size and show something."""

from collections.abc import Iterator

from gtpipe.errors import GtpipeError
from gtpipe.perception.io.source_files import DamagedFileError, Fault
from gtpipe.perception.model import kinds
from gtpipe.perception.readers.solo import side_files
from gtpipe.perception.readers.solo.columns import FILES, RGB
from gtpipe.pipelines.inspect.validation.capture import Capture, objects_in
from gtpipe.pipelines.inspect.validation.findings import Finding, Severity
from gtpipe.pipelines.inspect.validation.pixels import channels_last, is_photo, is_uniform, size_of


def unreadable(error: GtpipeError, column: str | None = None) -> Finding:
    if not isinstance(error, DamagedFileError):
        return Finding("unreadable_file", str(error), column=column)
    check = "wrong_size" if error.fault is Fault.WRONG_SIZE else "unreadable_file"
    return Finding(check, f"{error.path}: {error.cause}.", column=column)


def missing_files(capture: Capture) -> Iterator[Finding]:
    """In a stored dataset these are null cells, which is no fault of the dataset."""
    severity: Severity = "note" if capture.is_stored else "error"
    verb = "was missing from the source" if capture.is_stored else "is missing"
    annotations = objects_in(capture.source_capture.get("annotations"))
    for record in (capture.source_capture | {"@column": RGB}, *annotations):
        column = str(record.get("@column"))
        if record.get("filename") and column in capture.values and capture.values[column] is None:
            yield Finding("missing_file", f"{record['filename']} {verb}.", severity, column)
    named = list(side_files.naming_files([each for each in annotations if "@column" not in each]))
    if named and FILES not in capture.unreadable and not capture.is_stored:
        held = {} if capture.values.get(FILES) is None else side_files.unpacked(capture.values[FILES])
        for each in named:
            if side_files.member_name(capture.values["sequence"], each["filename"]) not in held:
                yield Finding("missing_file", f"{each['filename']} {verb}.", severity, FILES)


def sizes(capture: Capture) -> Iterator[Finding]:
    """A step may have been told to leave a column as it is."""
    for column, values in capture.of_kind(*kinds.KINDS.values()):
        camera = capture.camera_of(column)
        if camera and camera["width"] is not None and (size := size_of(column, values)):
            capture.checked.add("wrong_size")
            if size != (camera["width"], camera["height"]):
                message = f"The image is {size[0]}x{size[1]}, but its camera is {camera['width']}x{camera['height']}."
                yield Finding("wrong_size", message, "note" if capture.applied.is_processed else "error", column.name)


def blank_images(capture: Capture) -> Iterator[Finding]:
    for column, values in capture.of_kind(kinds.RGB, kinds.IMAGE):
        if is_photo(column) and values.size:
            capture.checked.add("blank_image")
            if is_uniform(pixels := channels_last(column, values)):
                # A crop may well fall on a plain part of the scene.
                severity: Severity = "note" if capture.applied.is_processed else "error"
                message = f"Every pixel has the colour {tuple(pixels[0, 0].tolist())}."
                yield Finding("blank_image", message, severity, column.name)
