"""Finding steps that reach none of a pipeline's outputs. Such a step is a mistake in the pipeline."""

from collections.abc import Collection, Mapping

from gtpipe.perception.model.image_values import NORMALIZED
from gtpipe.pipelines.plan.graph import Node, needed_for
from gtpipe.pipelines.trace import Entry, Flow
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain


def marks_of_step(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> frozenset[Node]:
    """The nodes through which a step can reach a result. Empty if it acts without any, or changes nothing."""
    old_values = {entry.value for entry in before.values()}
    marks: set[Node] = set()
    for name, entry in after.items():
        old = before.get(name)
        if entry.value not in old_values:
            marks.add(entry.value.as_objects if isinstance(entry.value, ObjectLists) else entry.value)
            # The next geometric step starts again from the source's pixels, and takes over only the mapping.
            if isinstance(entry, WarpChain) and entry.warps:
                marks.add(entry.warps[-1].matrices)
        elif old and old.column.labels != entry.column.labels:
            return frozenset()
    return frozenset(marks)


def idle_steps(flow: Flow, kept: Collection[str]) -> dict[int, str]:
    """What is wrong with each step that reaches none of the kept columns, by its number."""
    entries = [entry for name, entry in flow.entries.items() if name in kept or name in flow.state.unselected]
    needed, marks = needed_for([*flow.state.selections, *(entry.value for entry in entries)]), flow.state.marks
    idle = {
        number: "It reaches none of the pipeline's outputs: what it writes is overwritten, dropped or not in 'keep'. "
        "Keep its result, move it before the step that should use it, or remove it."
        for number, own in marks.items()
        if own and needed.isdisjoint(own)
    }
    normalized = [entry for entry in entries if entry.column.encoding == NORMALIZED and entry.column.name in kept]
    for number, image in flow.state.default_images.items():
        names = [entry.column.name for entry in normalized if entry.column.derived_from in (None, image)]
        if names and needed_for(entry.value for entry in normalized).isdisjoint(marks[number]):
            idle[number] = (
                f"It does not reach '{names[0]}', which was made from '{image}' before it. Put it before "
                f"'normalize'; or, to change only '{image}', set input = '{image}' and keep that column."
            )
    return idle
