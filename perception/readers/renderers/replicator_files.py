"""Finding the files of Replicator's BasicWriter, which are named `<annotator>_<frame>.<suffix>`."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gtpipe.perception.io.locations import is_file
from gtpipe.perception.io.source_files import Damage, read_json
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.renderers.run import SENSOR, Scan, has_name, inside, listing, subfolders

_ANNOTATORS = (
    "rgb|normals|distance_to_image_plane|distance_to_camera|semantic_segmentation|instance_segmentation|"
    "instance_id_segmentation|bounding_box_2d_tight|bounding_box_2d_loose|bounding_box_3d|camera_params|"
    "motion_vectors|occlusion|pointcloud|skeleton(?:_data)?"
)
_PARTS = "labels|prim_paths|mapping|semantics_mapping|rgb|normals|semantic|instance"
_NAME = rf"(?P<annotator>{_ANNOTATORS})(?P<part>_(?:{_PARTS}))?_(?:(?P<sequence>[0-9]{{1,18}})_)?"
_END = r"(?P<step>[0-9]{1,18})\.(?P<suffix>png|jpe?g|exr|npy|json)"
_FILE, _PREFIXED_FILE = re.compile(_NAME + _END), re.compile(rf"(?P<camera>.+?)_{_NAME}{_END}")
_ANNOTATOR = re.compile(_ANNOTATORS)
# Other programs call their files rgb_0000.png too.
_TELLTALES = (
    *("distance_to_image_plane", "distance_to_camera", "semantic_segmentation", "instance_segmentation"),
    *("bounding_box_2d_tight", "bounding_box_2d_loose", "bounding_box_3d", "camera_params"),
)
_TELLTALE_FILE = re.compile(rf"({'|'.join(_TELLTALES)})(_(?:{_PARTS}))?(_[0-9]+){{1,2}}\.(npy|json)", re.IGNORECASE)
_TELLTALE_END = re.compile(rf".*{_TELLTALE_FILE.pattern}", re.IGNORECASE)
_CAMERAS_LOOKED_AT = 8
METADATA = "metadata.txt"

FrameKey = tuple[int, int, str]
Templates = tuple[tuple[str, str], ...]
"""For each of a frame's files, such as "bounding_box_3d_labels.json", its path with `{}` for the frame's number."""


class FrameFiles(NamedTuple):
    """One capture's files. Most captures of a run share their templates."""

    number: str
    """As the names spell it, with any sequence number."""
    templates: Templates

    def paths(self) -> dict[str, str]:
        return {role: self.number.join(template.rsplit("{}", 1)) for role, template in self.templates}


class _Folder(NamedTuple):
    path: str
    camera: str | None
    """None if each file's name starts with its camera's."""


def _folders(root: Location) -> Iterator[_Folder]:
    """Yield the folders that may hold files: the root, `<annotator>/` and `<camera>/<annotator>/`."""
    yield _Folder("", SENSOR)
    for name in subfolders(root):
        if _ANNOTATOR.fullmatch(name.lower()):
            yield _Folder(name, None)
        else:
            inner = (each for each in listing(root / name).values() if _ANNOTATOR.fullmatch(each.lower()))
            yield from (_Folder(f"{name}/{each}", name) for each in inner)


def _matches(root: Location, folder: _Folder) -> Iterator[tuple[re.Match[str], str]]:
    for lower, name in listing(inside(root, folder.path)).items():
        if match := _FILE.fullmatch(lower) or (folder.camera is None and _PREFIXED_FILE.fullmatch(lower)):
            yield match, name


def is_run(root: Location) -> bool:
    """Whether a folder has the writer's metadata, or a file that only it names so."""
    if is_file(root / METADATA):
        with contextlib.suppress(Damage):
            if type(metadata := read_json(root / METADATA)) is dict and metadata.get("name") == "BasicWriter":
                return True
    if has_name(root, _TELLTALE_FILE):
        return True
    # A folder of runs that have a folder for each annotator looks like one run's cameras. Their metadata tells.
    cameras = (root / name for name in subfolders(root)[:_CAMERAS_LOOKED_AT])
    holders = root, *(camera for camera in cameras if not is_file(camera / METADATA))
    return any(
        has_name(holder / annotator, _TELLTALE_END if holder is root else _TELLTALE_FILE)
        for holder in holders
        for annotator in _TELLTALES
    )


def frames_in(root: Location, scan: Scan) -> Mapping[FrameKey, FrameFiles]:
    """List each capture's files."""
    found: dict[FrameKey, tuple[str, dict[str, str]]] = {}
    shared: dict[str, str] = {}
    for folder in _folders(root):
        start = f"{folder.path}/" if folder.path else ""
        for match, name in _matches(root, folder):
            annotator, part, sequence, step, suffix = match.groups()[-5:]
            camera = folder.camera or (name[: match.end("camera")] if match.re is _PREFIXED_FILE else SENSOR)
            number = f"{sequence}_{step}" if sequence else step
            spelled, files = found.setdefault((int(sequence or 0), int(step), camera), (number, {}))
            role = f"{annotator}{part or ''}.{suffix}"
            if spelled != number or role in files:
                scan.warnings.add("files are left out, since others have their frame's number", start + name)
                continue
            template = f"{start}{name[: -len(number) - len(suffix) - 1]}{{}}{name[-len(suffix) - 1 :]}"
            files[role] = shared.setdefault(template, template)
    layouts: dict[Templates, Templates] = {}
    listed = ((key, number, tuple(sorted(files.items()))) for key, (number, files) in sorted(found.items()))
    return {key: FrameFiles(number, layouts.setdefault(own, own)) for key, number, own in listed}
