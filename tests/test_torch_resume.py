"""The torch loader inside other libraries' loops: resuming from their checkpoints, and a DataLoader around it."""

import pickle
from collections import Counter

import numpy as np
import pytest

import gtpipe
from gtpipe.errors import UsageError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader  # noqa: E402

from gtpipe.torch import Dataset, batches  # noqa: E402

FLIP = [{"use": "random_flip"}]
CROPS = [{"use": "crop_objects", "width": 8, "height": 8}]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """14 captures with 1 to 3 boxes each."""
    boxes = [{"label": "a", "x": x, "y": 1, "width": 4, "height": 4} for x in (1, 7, 13)]
    rows = [{"rgb": np.full((16, 32, 3), row, np.uint8), "boxes2d": boxes[: 1 + row % 3]} for row in range(14)]
    return gtpipe.write(tmp_path_factory.mktemp("resume") / "data", rows).destination


@pytest.fixture
def restart(monkeypatch):
    """Forget the passes so far, as a new process has."""
    return lambda: monkeypatch.setattr("gtpipe.pipelines.loader.epochs._passes", Counter())


def drawn(batch):
    return [(int(row), boxes[0]["x"]) for row, boxes in zip(batch["sequence"], batch["boxes2d"], strict=True)]


def flipping(data, **options):
    return batches(data, FLIP, 4, columns="boxes2d", shuffle=True, workers=1, **options)


def epochs(data, *numbers):
    return [drawn(batch) for number in numbers for batch in flipping(data, epoch=number)]


def fit(make_loader, folder, resume=None, save=None, **options):
    """Train for three epochs, and return what each step was given."""
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def train_dataloader(self):
            return make_loader(self.trainer)

        def training_step(self, batch, number):
            seen.append(drawn(batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=save)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, **quiet, **options)
    trainer.fit(Model(), ckpt_path=resume and folder / f"step={resume}.ckpt")
    return seen


@pytest.mark.parametrize(
    ("save", "step", "limit"),
    [(None, 4, 4), (2, 6, 4), (4, 4, 4), (None, 3, 3), (3, 3, 3)],
    ids=["after an epoch", "within one", "at its last batch", "after a shortened one", "at that one's last batch"],
)
def test_a_resumed_lightning_run_gets_the_batches_that_were_left(data, tmp_path, restart, save, step, limit):
    expected = [batch for number in range(3) for batch in epochs(data, number)[:limit]]
    restart()
    assert fit(lambda _: flipping(data), tmp_path, save=save, limit_train_batches=limit) == expected
    restart()
    assert fit(lambda _: flipping(data), tmp_path, step, save, limit_train_batches=limit) == expected[step:]


def test_lightning_leaves_a_pinned_epoch_alone(data, tmp_path):
    assert fit(lambda _: flipping(data, epoch=7), tmp_path) == epochs(data, 7, 7, 7)
    assert fit(lambda _: flipping(data, epoch=7), tmp_path, 4) == epochs(data, 7, 7)


def test_further_passes_in_a_trainers_epoch_draw_afresh(data, restart):
    restart()
    loader = flipping(data)
    loader.sampler.set_epoch(5)
    first, second = ([drawn(batch) for batch in loader] for _ in range(2))
    assert first == epochs(data, 5) != second


def test_a_dataset_that_is_seeded_by_the_step_repeats_no_epoch(data, tmp_path, restart):
    def make(trainer):
        return DataLoader(Dataset(data, FLIP, columns="boxes2d", seed=trainer.global_step), 14)

    restart()
    before = fit(make, tmp_path)
    restart()
    assert len({tuple(batch) for batch in before[:1] + fit(make, tmp_path, 1)}) == 3


@pytest.mark.parametrize("done", [2, 4])
def test_accelerate_restores_a_registered_loader(data, tmp_path, restart, done):
    accelerate = pytest.importorskip("accelerate")

    def start():
        restart()
        accelerator, loader = accelerate.Accelerator(), flipping(data)
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = start()
    list(loader)
    for number, _ in enumerate(loader, 1):
        if number == done < 4:
            break
    accelerator.save_state(tmp_path)
    accelerator, loader = start()
    accelerator.load_state(tmp_path)
    assert [drawn(batch) for _ in range(2) for batch in loader] == epochs(data, 1, 2, 3)[done : 8 + done // 4 * 4]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("steps", "options"), [(FLIP, {}), (CROPS, {}), (CROPS, {"rank": 1, "world_size": 2, "drop_last": True})]
)
def test_a_dataloader_gives_the_loaders_own_batches(data, workers, steps, options):
    loader = batches(data, steps, 4, columns="boxes2d", shuffle=True, epoch=2, **options)
    around = DataLoader(loader, batch_size=None, num_workers=workers)
    assert [drawn(batch) for batch in around] == [drawn(batch) for batch in loader]
    assert len(around) == len(list(loader)) > 2


@pytest.mark.parametrize("persistent", [False, True])
def test_each_pass_of_a_dataloaders_workers_is_new_and_has_each_row_once(data, persistent):
    loader = flipping(data)
    around = DataLoader(loader, batch_size=None, num_workers=2, persistent_workers=persistent)
    first, second = ([row for batch in around for row in batch["sequence"]] for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(14))
    loader.set_epoch(9)
    assert [drawn(batch) for batch in around] == epochs(data, 9)


def test_the_workers_of_two_ranks_share_no_row(data):
    ranks = [DataLoader(flipping(data, rank=rank, world_size=2), None, num_workers=2) for rank in range(2)]
    assert sorted(row for rank in ranks for batch in rank for row in batch["sequence"]) == list(range(14))


def test_a_used_loader_can_go_to_a_spawned_worker(data):
    loader = flipping(data, epoch=1)
    next(loader)
    assert [drawn(batch) for batch in pickle.loads(pickle.dumps(loader))] == epochs(data, 1)


def test_workers_refuse_to_move_batches(data):
    with pytest.raises(UsageError, match="num_workers=0"):
        list(DataLoader(flipping(data, to="meta"), None, num_workers=1))
