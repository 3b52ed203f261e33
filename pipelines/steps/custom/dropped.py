"""An object that a NumPy step takes out of its lists leaves the other lists and the masks too.

If it stayed in a mask, an export would give it a box again.
"""

from collections.abc import Mapping

from gtpipe.errors import DataError
from gtpipe.perception.labels.keys import difference, is_among, owners_and_ids, union
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Flow, Host, read_pixels
from gtpipe.pipelines.transforms.objects import put_ids, remove_objects, semantic_masks_alone
from gtpipe.pipelines.transforms.views import object_groups
from gtpipe.sentis.enums import DataType


def remove_dropped_objects(flow: Flow, returned: Mapping[str, Host], place: str) -> None:
    """Remove what none of the `returned` lists has any longer. Call it before those replace the columns."""
    for group in object_groups(flow):
        if not (names := [column.name for column in group.lists if column.name in returned]):
            continue
        lists = [each for name in names for each in (flow.objects(name), returned[name].as_objects)]
        gone = Host(_dropped, *lists, place=f"{place}: It took objects out of '{names[0]}'", doubt=group.doubt)
        for mask in semantic_masks_alone(flow, group):
            check = Host(_refuse, gone, place=place, mask=mask.name)
            put_ids(flow, flow.checked(read_pixels(flow, mask, DataType.INT), check), mask, 0, 0)
        remove_objects(flow, group, gone, 0)


def _dropped(*lists: Objects, place: str, doubt: str | None) -> Array:
    """The keys of the dropped objects, given each list before and after the call."""
    pairs = list(zip(lists[::2], lists[1::2], strict=True))
    # A list is null where the function was not called.
    before = union(*(old.keys[~new.is_null[old.owners]] for old, new in pairs))
    after = union(*(new.keys for _, new in pairs))
    gone, added = difference(before, after), difference(after, before)
    if len(gone) and doubt:
        raise DataError(f"{place}. {doubt}")
    if is_among(owners_and_ids(gone)[0], owners_and_ids(added)[0]).any():
        raise DataError(
            f"{place} and added others, so they may only have new ids, which the other lists and masks lack. "
            "Keep each object's 'instance_id'; or return those columns too, or leave them out with 'keep'."
        )
    return gone


def _refuse(gone: Array, place: str, mask: str) -> None:
    if len(gone):
        raise DataError(
            f"{place}: It dropped objects, which cannot be found in '{mask}' without an instance mask. "
            f"Add '{mask}' to 'input' and 'output', or leave it out with 'keep'."
        )
