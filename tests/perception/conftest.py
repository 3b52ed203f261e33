import json
import shutil

import pytest


class EditableRun:
    """A copy of the sample's first sequence, whose first frame a test changes."""

    def __init__(self, root):
        self.root = root
        self.folder = root / "sequence.0"
        self.path = self.folder / "step0.frame_data.json"
        self.frame = json.loads(self.path.read_bytes())
        self.capture = next(capture for capture in self.frame["captures"] if capture["id"] == "camera")

    def record(self, type_name):
        """The first camera's annotation or metric of that type."""
        records = [*self.capture["annotations"], *self.frame["metrics"]]
        return next(r for r in records if r["@type"].endswith(type_name) and r["sensorId"] == "camera")

    def file(self, type_name=None):
        return self.folder / (self.record(type_name) if type_name else self.capture)["filename"]

    def save(self):
        self.path.write_text(json.dumps(self.frame), encoding="utf-8")
        return self.root


@pytest.fixture
def solo_run(sample, tmp_path):
    root = shutil.copytree(sample, tmp_path / "run", ignore=shutil.ignore_patterns("sequence.[1-9]*"))
    metadata = json.loads((root / "metadata.json").read_bytes())
    del metadata["totalFrames"], metadata["totalSequences"]
    (root / "metadata.json").write_text(json.dumps(metadata), encoding="utf-8")
    return EditableRun(root)
