import shutil

import pytest
import trackeval

import gtpipe


def test_trackeval_scores_the_mot_export_perfectly_against_itself(sample, tmp_path):
    out = gtpipe.convert(sample, tmp_path / "out", to="mot").destination
    (tracks := tmp_path / "trackers/truth/data").mkdir(parents=True)
    for sequence in (out / "train").iterdir():
        shutil.copy(sequence / "gt/gt.txt", tracks / f"{sequence.name}.txt")
    folders = {
        "GT_FOLDER": out / "train",
        "SEQMAP_FILE": out / "seqmaps/train.txt",
        "TRACKERS_FOLDER": tracks.parents[1],
    }
    settings = {name: str(path) for name, path in folders.items()} | {"SKIP_SPLIT_FOL": True}
    metrics = [trackeval.metrics.HOTA(), trackeval.metrics.CLEAR(), trackeval.metrics.Identity()]
    evaluator = trackeval.Evaluator({"PLOT_CURVES": False, "LOG_ON_ERROR": None})
    results, _ = evaluator.evaluate([trackeval.datasets.MotChallenge2DBox(settings)], metrics)
    scores = results["MotChallenge2DBox"]["truth"]["COMBINED_SEQ"]["pedestrian"]
    assert (scores["HOTA"]["HOTA"].mean(), scores["CLEAR"]["MOTA"], scores["Identity"]["IDF1"]) == pytest.approx(
        [1] * 3
    )
    assert scores["Count"]["GT_Dets"] == sum(len(row["boxes2d"]) for row in gtpipe.open(sample))
