"""`background`: real photos behind the objects."""

import functools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa

from gtpipe.errors import PipelineError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.dataset import SourceLike
from gtpipe.perception.io.locations import as_location, local_path
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.keys import difference, owners_and_ids
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.perception.views.splits import SPLIT, has_splits
from gtpipe.pipelines.steps.composites.columns import (
    have_one_size,
    note_composite,
    refuse,
    refuse_size,
    replace_pixels,
    require_one_size,
    stored_pixels,
)
from gtpipe.pipelines.steps.composites.photos import Photos, SourceOfPhotos, Windows, windows_of
from gtpipe.pipelines.steps.declaration import Span, between, setting, span
from gtpipe.pipelines.steps.randomness import RandomStep
from gtpipe.pipelines.steps.values import image_for, require_rgb, white_of
from gtpipe.pipelines.trace import GROUP, NOTHING, Flow, Host, Symbol, fed, read_pixels
from gtpipe.pipelines.trace.host import Fed
from gtpipe.pipelines.transforms.geometry.warp import scalings
from gtpipe.pipelines.transforms.lineage import outdate
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask
from gtpipe.pipelines.transforms.objects import remove_objects, with_labels
from gtpipe.pipelines.transforms.views import LABELLED, object_groups
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.warps import MATRIX_SHAPE, fixed_point, warp_bilinear

# In these, 0 means that nothing is known of a pixel.
_CLEARED = kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.NORMAL, kinds.POSITION


class Background(RandomStep, name="background"):
    """Augmentation: put a random part of a real photo behind the objects.

    It replaces the pixels that are 0 in the instance mask, unless the semantic mask shows an object there.
    There the semantic mask, depth, normals and points become 0, which is "no data". An object that no mask shows is
    painted over, and leaves the lists. Flow and other maps no longer fit: leave them out with `keep`.

    Training captures never share a photo with other splits: photos serve the split of their own name, and of photos
    that are not split, a fifth serves the captures outside train. The photos' own labels are not used, so they
    should show none of your classes.
    """

    source: Annotated[SourceLike, SourceOfPhotos()] = setting("The photos: anything that `open` takes.")
    input: str | None = setting("The image. By default, the only RGB column.", default=None)
    mask: str | None = setting(
        "What tells the objects from the background. By default the instance mask, else the semantic mask, else alpha.",
        default=None,
    )
    zoom: Span = setting(
        "How far to enlarge the photo, as [lowest, highest]. At 1 it just covers the frame.",
        default=(1.0, 1.5),
        least=1,
        most=100,
    )
    passes_over_itself: ClassVar[bool] = True

    @classmethod
    def with_paths_from(cls, folder: Path, table: Mapping[str, Any]) -> Mapping[str, Any]:
        def located(given: Any) -> Any:
            if isinstance(given, list):
                return list(map(located, given))
            path = local_path(as_location(given.replace("\\", "/"), "source")) if isinstance(given, str) else None
            return given if path is None else folder / path

        return {key: located(value) if match_name(key, ["source"]) else value for key, value in table.items()}

    @property
    def photos(self) -> Photos:
        assert isinstance(self.source, Photos)  # it is, once the settings are checked
        return self.source

    def sources(self) -> Sequence[Location]:
        return self.photos.paths

    def fingerprint(self) -> str | None:
        return self.photos.fingerprint()

    def apply(self, flow: Flow) -> None:
        has_alpha = any(each.name not in flow.state.provisional for each in flow.of_kind(kinds.ALPHA))
        masks = kinds.INSTANCE, kinds.SEMANTIC, *[kinds.ALPHA] * has_alpha
        image, mask = image_for(flow, self.input), flow.pick(self.mask, *masks, setting="mask")
        require_rgb(image)
        if not share_a_camera(image, mask):
            raise PipelineError(f"'{mask.name}' is not of the camera of '{image.name}'. Set 'mask' to one that is.")
        require_one_size(flow, image, mask)
        if self.probability == 0:
            return
        note_composite(flow)
        draws, chosen = flow.draws(4), flow.chosen() or Host(lambda group: np.ones(len(group.captures), bool), GROUP)
        if flow.lacks(image.name) or flow.lacks(mask.name):
            flow.count("Captures that kept their background, since they lack the image or the mask", chosen)
            return

        if mask.kind == kinds.SEMANTIC and self.mask is None:
            _refuse_other_classes(flow, mask)
        others = [each for each in flow.usable(flow) if each.dims and share_a_camera(each, image)]
        others = [each for each in others if each.name not in (image.name, mask.name)]
        is_chosen = fed(chosen, (), DataType.INT) != 0
        old, photo = read_pixels(flow, image), self._photo(flow, image, draws, chosen)
        if mask.kind == kinds.ALPHA:
            opacity = (read_pixels(flow, mask) / white_of(mask, "in the step that makes it")).where(is_chosen, 1.0)
            is_behind, new = opacity == 0, photo + (old - photo) * opacity
            replace_pixels(flow, mask, stored_pixels(flow, mask).where(~is_chosen, OPAQUE))
        else:
            is_behind = _is_background(flow, mask, others, chosen) & is_chosen
            new = photo.where(is_behind, old)
        assert image.element_type
        replace_pixels(flow, image, new if image.element_type.dtype.kind == "f" else (new + 0.5).floor())
        for column in others:
            _follow(flow, column, image, is_behind)
        outdate(flow, [image])
        if self.input is None:
            flow.state.default_images[flow.step_number] = image.name

    def _photo(self, flow: Flow, image: Column, draws: Host, chosen: Host) -> Symbol:
        """Each capture's photo, (3, H, W), with the size and the white of the image."""
        size, white = flow.size_of(image), white_of(image, "in the step that makes it")
        assert size
        splits = flow.source_column(SPLIT) if has_splits(flow.source) else NOTHING
        windows = Host(self._windows, draws, splits, size.values, chosen)
        canvas = Fed(Host(operator.attrgetter("canvases"), windows), DataType.INT, (None, None, 3), np.uint8)
        matrices = Host(lambda each: fixed_point(scalings(each.scales)[:, :2], interpolates=True), windows)
        matrix, grid = fed(matrices, MATRIX_SHAPE, DataType.INT), read_pixels(flow, image, DataType.INT)
        photo = canvas.astype(float).apply(warp_bilinear, matrix, grid.transpose([2, 1, 0]), (1, 0), True)
        return photo.transpose([2, 0, 1]) * (white / BYTE_SCALE)

    def _windows(self, draws: Array, splits: pa.Array | None, frames: Array, chosen: Array) -> Windows:
        photos, zooms = self.photos.drawn(draws[:, 0], splits), between(span(self.zoom), draws[:, 1])
        return windows_of(photos, frames, zooms, draws[:, 2:], chosen)


def _refuse_other_classes(flow: Flow, semantic: Column) -> None:
    """Refuse the lists that have objects which a semantic mask may not show, since they would be painted over."""
    for column in flow.usable(flow.of_kind(*LABELLED)):
        if (others := own_classes(column) - own_classes(semantic)) and not flow.lacks(column.name):
            lacking = f"'{semantic.name}' has no class '{min(others)}', so such objects may be painted over."
            refuse(flow, column, f"{lacking} If it shows them under another name, set mask = '{semantic.name}'.")


def _is_background(flow: Flow, mask: Column, others: list[Column], chosen: Host) -> Symbol:
    """Flag the pixels that show no object, and remove the objects that have no other pixels."""
    is_background = read_pixels(flow, mask, DataType.INT) == 0
    if mask.kind != kinds.INSTANCE:
        return is_background
    # Labelers can have different classes, so an object may be in the semantic mask alone.
    painted = own_classes(*flow.usable(TracedMask(flow, mask).listings()))
    others_listed, shown = own_classes(*flow.usable(flow.of_kind(*LABELLED))) - painted, set[str]()
    for semantic in (each for each in others if each.kind == kinds.SEMANTIC and have_one_size(flow, each, mask)):
        unpainted = {id_: name for id_, name in semantic.labels.items() if name in others_listed and id_ > 0}
        if unpainted and not flow.lacks(semantic.name):
            ids = read_pixels(flow, semantic, DataType.INT)
            is_background = functools.reduce(operator.and_, (ids != id_ for id_ in unpainted), is_background)
            shown.update(unpainted.values())
    for group in (each for each in object_groups(flow) if each.mask and each.mask.name == mask.name):
        for boxes in (each for each in group.usable(flow, kinds.BOXES2D) if not each.tight):
            found = TracedMask(flow, mask).measure(boxes, with_loose=True)
            gone = Host(difference, Host(_without_pixels, found, chosen), with_labels(flow, [boxes], shown))
            remove_objects(flow, group, gone, None)
    return is_background


def _without_pixels(found: MaskStatistics, chosen: Array) -> Array:
    keys = found.objects.keys[found.counts == 0]
    return np.asarray(keys[chosen[owners_and_ids(keys)[0]]])


def _follow(flow: Flow, column: Column, image: Column, is_behind: Symbol) -> None:
    """Make another column over the frame fit the new image, or mark it as wrong."""
    if column.kind in (kinds.INSTANCE, kinds.RGB, kinds.IMAGE):
        return
    if column.kind not in (*_CLEARED, kinds.ALPHA):
        refuse(flow, column, "It would still show the old background.")
    elif not have_one_size(flow, column, image):
        refuse_size(flow, column, image)
    else:
        fill = OPAQUE if column.kind == kinds.ALPHA else 0
        replace_pixels(flow, column, stored_pixels(flow, column).where(~is_behind, fill))
