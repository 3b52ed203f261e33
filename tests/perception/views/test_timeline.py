import pyarrow as pa

import gtpipe
from gtpipe.perception.dataset import find_sources
from gtpipe.perception.views.timeline import NO_ROW, timeline_of

NAMES = "run", "sequence", "step", "sensor"


def test_a_row_is_found_only_in_its_own_run_sequence_and_camera(tmp_path):
    keys = [
        (run, sequence, step, sensor)
        for run in "ab"
        for sequence in (0, 7)
        for step in (0, 1, 2, 4)
        for sensor in ("left", "right")
        if (step, sensor) != (1, "right")
    ]
    rows = [dict(zip(NAMES, key, strict=True)) | {"value": 1} for key in keys]
    timeline = timeline_of(find_sources(gtpipe.write(tmp_path / "data", rows).destination).open().whole)
    asked = [*keys, ("c", 0, 0, "left"), ("a", 0, 0, "top")]
    table = pa.table(list(zip(*asked, strict=True)), NAMES)
    for steps in (0, 1, -1, 2):
        wanted = [(run, sequence, step + steps, sensor) for run, sequence, step, sensor in asked]
        assert timeline.find(table, steps).tolist() == [keys.index(key) if key in keys else NO_ROW for key in wanted]
