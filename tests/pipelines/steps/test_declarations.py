"""The mistakes that the author of a new step or kind can make are caught."""

import pytest
from small_runs import write_solo

import gtpipe
from gtpipe.perception.model import kinds
from gtpipe.pipelines.steps import STEPS
from gtpipe.pipelines.steps.declaration import BuiltInStep
from gtpipe.pipelines.transforms.geometry.rules import RULES
from gtpipe.pipelines.transforms.geometry.warp import Traits


def test_two_steps_cannot_share_a_name():
    with pytest.raises(TypeError, match="already a step called 'flip'"):
        type("Flip", (BuiltInStep,), {}, name="flip")


@pytest.mark.parametrize(
    ("step", "trait"),
    [
        ({"use": "crop", "width": 9, "height": 9}, "crops"),
        ({"use": "pad", "left": 2}, "pads"),
        ({"use": "flip"}, "mirrors"),
    ],
)
def test_a_mapping_must_keep_to_its_traits(step, trait, tmp_path, monkeypatch):
    monkeypatch.setattr(STEPS[step["use"]], "traits", lambda self: Traits())
    with pytest.raises(TypeError, match=f"{trait}=True"):
        gtpipe.process(write_solo(tmp_path / "run", sequences=1), tmp_path / "out", [step], dry_run=True)


def test_the_records_that_move_are_the_labels():
    unmoved = RULES[kinds.JSON]
    assert all(kind.is_label == (rule is not unmoved) for kind, rule in RULES.items() if kind.arrow_type)
