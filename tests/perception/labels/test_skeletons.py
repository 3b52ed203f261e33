import pytest

from gtpipe.perception.labels.skeletons import mirror_partners, unsure_joints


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
        ("lhip", "rhip"),
        ("LHIP", "RHIP"),
        ("lsho", "rsho"),
        ("leftear", "rightear"),
        ("wheel_FL", "wheel_FR"),
        ("Pfote_Lä_L", "Pfote_Lä_R"),
    ],
)
def test_left_and_right_are_found_as_rigs_name_them(pair):
    names = ["Lip", "Rip", *pair]
    template = {"keypoints": [{"label": name, "index": index} for index, name in enumerate(names)]}
    assert mirror_partners(template) == {0: 0, 1: 1, 2: 3, 3: 2}


def template_of(names):
    return {"keypoints": [{"label": name, "index": index} for index, name in enumerate(names.split())]}


@pytest.mark.parametrize(
    "names", ["wheel_FL wheel_FR wheel_RL wheel_RR", "LF RF LR RR", "L_F_Paw R_F_Paw L_R_Paw R_R_Paw"]
)
def test_an_r_may_also_mean_rear(names):
    assert mirror_partners(template_of(names)) == {0: 1, 1: 0, 2: 3, 3: 2}


@pytest.mark.parametrize(
    ("names", "unsure"),
    [
        ("nose spine1 spine2 tail_base", ""),
        ("lhip rhip hitch", ""),
        ("corner", ""),
        ("port starboard", "port starboard"),
        ("left_eye right_eye left_ear", "left_ear"),
        ("left_eye right_eye lantenna rantenna", "lantenna rantenna"),
        ("left_lamp right_lamp wheel1 wheel2", "wheel1 wheel2"),
    ],
)
def test_names_that_do_not_tell_the_side(names, unsure):
    assert unsure_joints(template_of(names)) == unsure.split()
