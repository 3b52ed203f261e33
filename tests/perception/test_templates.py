import pytest

from gtpipe.perception.templates import mirror_partners


@pytest.mark.parametrize(
    "pair",
    [
        ("left_wrist", "right_wrist"),
        ("LShoulder", "RShoulder"),
        ("HandL", "HandR"),
        ("upper_arm.L", "upper_arm.R"),
        ("mixamorig:LeftUpLeg", "mixamorig:RightUpLeg"),
        ("LEFT EAR", "Right Ear"),
        ("lThigh", "rThigh"),
    ],
)
def test_left_and_right_are_found_as_rigs_name_them(pair):
    names = ["Lip", "Rip", *pair]
    template = {"keypoints": [{"label": name, "index": index} for index, name in enumerate(names)]}
    assert mirror_partners(template) == {0: 0, 1: 1, 2: 3, 3: 2}
