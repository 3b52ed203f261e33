"""Steps that rename and drop columns."""

from collections.abc import Sequence

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting, several
from gtpipe.pipelines.trace import Flow


def _not_a_key(flow: Flow, typed: str) -> str:
    """The column's name, even if an earlier step has left it wrong."""
    name = match_name(typed, list(flow.entries)) or flow.column(typed).name
    if flow.entries[name].column.kind in kinds.KEYS:
        raise PipelineError(f"'{name}' is a part of each row's key, so it must stay.")
    return name


class Rename(BuiltInStep, name="rename"):
    """Give a column another name."""

    input: str = setting("The column.")
    output: str = setting("Its new name.")

    def apply(self, flow: Flow) -> None:
        old, new = _not_a_key(flow, self.input), self.output.strip()
        if new != old and new in flow.state.unselected:
            flow.rename(new, f"{new} (not selected)")
        if not new:
            raise PipelineError("'output' is empty. Give the new name.")
        if match_name(new, list(flow.entries)) not in (None, old):
            raise PipelineError(f"There is a column '{new}' already. Drop it first, or choose another name.")
        flow.rename(old, new)


class Drop(BuiltInStep, name="drop"):
    """Remove columns. They are not even read, unless an earlier step needs them."""

    input: str | Sequence[str] = setting("The column, or the columns.")

    def apply(self, flow: Flow) -> None:
        for name in {_not_a_key(flow, typed) for typed in several(self.input)}:
            flow.drop(name)
