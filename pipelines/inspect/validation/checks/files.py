"""Checks that a capture's files are there, have the right size and show something."""

from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import FILES, RGB
from gtpipe.perception.views import side_files
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results
from gtpipe.pipelines.inspect.validation.frame import Capture, camera_name, is_camera_image, records_in, size_of
from gtpipe.pipelines.inspect.validation.labels import channels_last, is_uniform


def missing_files(capture: Capture) -> Results:
    """Every file that Unity's record names exists. In a stored dataset, a null for a missing one is only noted."""
    verb = "was missing from the source" if capture.is_stored else "is missing"
    annotations = records_in(capture.unity_record.get("annotations"))
    for record in (capture.unity_record | {"@column": RGB}, *annotations):
        name = str(record.get("@column"))
        if record.get("filename") and name in capture.values and capture.values[name] is None:
            yield Problem(f"{record['filename']} {verb}.", capture.schema[name], is_note=capture.is_stored)
    named = list(side_files.naming_files([each for each in annotations if "@column" not in each]))
    if named and FILES in capture.values and not capture.is_stored:
        held = {} if capture.values[FILES] is None else side_files.unpacked(capture.values[FILES])
        for each in named:
            if side_files.member_name(capture.values["sequence"], each["filename"]) not in held:
                yield Problem(f"{each['filename']} {verb}.", capture.schema[FILES])


def sizes(capture: Capture) -> Results:
    """Each tensor has its camera's size, unless a step was told to leave it as it is."""
    for column, values in capture.held(each for each in capture.schema.values() if each.dims):
        camera, size = capture.values.get(camera_name(column, capture.schema) or ""), size_of(column, values)
        if size and camera and camera["width"] is not None:
            yield CHECKED
            if size != (camera["width"], camera["height"]):
                message = f"The image is {size[0]}x{size[1]}, but its camera is {camera['width']}x{camera['height']}."
                yield Problem(message, column, is_note=capture.applied.is_processed)


def blank_images(capture: Capture) -> Results:
    """An image has more than one colour, though a crop may fall on a plain part of the scene."""
    for column, values in capture.held(capture.schema.of_kind(kinds.RGB, kinds.IMAGE)):
        if is_camera_image(column) and values.size:
            yield CHECKED
            if is_uniform(pixels := channels_last(column, values)):
                message = f"Every pixel has the colour {tuple(pixels[0, 0].tolist())}."
                yield Problem(message, column, is_note=capture.applied.is_processed)
