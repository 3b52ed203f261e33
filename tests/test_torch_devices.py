"""Batches on their way to a device: `to=`, `Batch.to`, pinned memory, and the libraries that move batches."""

import subprocess
import sys

import numpy as np
import pytest
from scenes import stripes, written

import gtpipe
from gtpipe.errors import BackendError, UsageError

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, IterableDataset  # noqa: E402

from gtpipe.torch import Batch, batches, devices, loader  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")
ROWS = 96


@pytest.fixture(params=["meta", pytest.param("cuda:0", marks=needs_cuda)])
def target(request):
    """Another device than the CPU. "meta" is everywhere, and has shapes but no values."""
    return torch.device(request.param)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    labels = {1: "a", 5: "b"}
    return written(tmp_path_factory.mktemp("labelled") / "data", [stripes(labels)] * 6, labels)


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each row's `x` is large enough to be pinned, and is full of the row's number."""
    rows = ({"x": np.full((256, 256), number, np.int32)} for number in range(ROWS))
    return gtpipe.write(tmp_path_factory.mktemp("numbered") / "data", rows).destination


def tensors_of(batch):
    targets = [tensor for each in batch.targets(masks=True) for tensor in each.values()]
    return [batch["rgb"], batch["instance"], batch.present("rgb"), *batch.padded(4).values(), *targets]


def check_moved(moved, batch, target):
    assert type(moved) is Batch and moved.device == target and moved["boxes2d"] == batch["boxes2d"]
    for there, here in zip(tensors_of(moved), tensors_of(batch), strict=True):
        assert (there.device, there.shape, there.dtype) == (target, here.shape, here.dtype) and here.is_cpu
        assert there.is_meta or torch.equal(there.cpu(), here)


def check_numbers(tensors):
    found = torch.cat([each.cpu() for each in tensors])
    assert torch.equal(found, torch.arange(ROWS, dtype=torch.int32)[:, None, None].expand(-1, 256, 256))


def test_a_batch_moves_with_its_targets(labelled, target, backend):
    on_host = list(batches(labelled, batch_size=4))
    ahead = list(batches(labelled, batch_size=4, to=target, backend=backend))
    assert [each.size for each in ahead] == [4, 2]
    for batch, moved in zip(on_host, ahead, strict=True):
        check_moved(moved, batch, target)
        check_moved(batch.to(target), batch, target)
        check_moved(batch.to(target, non_blocking=False), batch, target)


def test_targets_move_when_a_batch_has_no_tensor(labelled, target):
    assert next(batches(labelled, columns="boxes2d", to=target)).targets()[0]["boxes"].device == target


def test_a_wrong_device_fails_at_the_call(labelled):
    with pytest.raises(UsageError, match="'gpu' is not a torch device"):
        batches(labelled, to="gpu")
    error, words = (UsageError, "are numbered") if torch.cuda.is_available() else (BackendError, "finds no CUDA GPU")
    with pytest.raises(error, match=words):
        batches(labelled, to="cuda:99")


@pytest.fixture
def blocks(monkeypatch):
    """The address and size of each block that would be pinned. Ordinary memory stands in for it."""
    made = []

    def allocate(size):
        block = torch.empty(size, dtype=torch.uint8)
        made.append((block.data_ptr(), size))
        return block

    monkeypatch.setattr(loader, "uses_cuda", lambda: True)
    monkeypatch.setattr(devices, "_pinned_bytes", allocate)
    return made


def test_results_are_views_of_pytorchs_own_blocks(numbered, blocks):
    """Only then does PyTorch know which block a `non_blocking` copy reads."""
    held = [batch["x"] for batch in batches(numbered, batch_size=4, workers=2)]
    check_numbers(held)
    assert {(each.untyped_storage().data_ptr(), each.untyped_storage().nbytes()) for each in held} == set(blocks)
    assert len(blocks) == 1 + ROWS // 16  # the first group is a single batch


def test_a_user_who_holds_many_batches_gets_ordinary_memory(numbered, blocks, monkeypatch):
    monkeypatch.setattr(devices, "memory_limit", lambda: 8 * (8 << 20))
    for _ in range(2):  # the second pass has the room that the first has given back
        blocks.clear()
        check_numbers([batch["x"] for batch in batches(numbered, batch_size=4, workers=1)])
        assert 4 <= len(blocks) <= 6  # of 12 groups of 2 MiB; groups under way may all see the last room


@needs_cuda
@pytest.mark.parametrize("how", ["plain", "to", "option"])
def test_no_buffer_is_reused_while_the_gpu_is_behind(numbered, how):
    busy, kept = torch.ones(8192, 8192, device="cuda"), []
    for batch in batches(numbered, batch_size=4, workers=1, to="cuda" if how == "option" else None):
        busy @ busy
        assert batch["x"].is_cuda or batch["x"].is_pinned()
        x = batch["x"].cuda(non_blocking=True) if how == "plain" else batch.to("cuda")["x"]
        kept.append(x.clone())
    check_numbers(kept)


@needs_cuda
def test_a_loader_does_not_start_cuda(numbered):
    script = "import sys, torch, gtpipe.torch as t; list(t.batches(sys.argv[1])); print(torch.cuda.is_initialized())"
    assert subprocess.check_output([sys.executable, "-c", script, numbered], text=True).strip() == "False"


class WholeBatches(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(batches(self.source, batch_size=4, workers=1))


def unchanged(batch):
    return batch


@pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:This process")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate", [None, unchanged])
def test_a_dataloader_pins_whole_batches(labelled, workers, collate):
    has_cuda = torch.cuda.is_available()
    if has_cuda:
        torch.cuda.init()  # before the worker is forked
    data = DataLoader(WholeBatches(labelled), None, num_workers=workers, pin_memory=True, collate_fn=collate)
    for given, batch in zip(data, batches(labelled, batch_size=4), strict=True):
        assert torch.equal(given["rgb"], batch["rgb"]) and given["rgb"].is_pinned() == has_cuda
        if collate:
            check_moved(given, batch, torch.device("cpu"))


def test_accelerate_moves_a_batch(labelled, target):
    accelerate = pytest.importorskip("accelerate")
    batch = next(batches(labelled))
    check_moved(accelerate.utils.send_to_device(batch, target), batch, target)
    accelerator = accelerate.Accelerator()
    (prepared,) = accelerator.prepare(batches(labelled, to=accelerator.device))
    assert prepared.device.type == accelerator.device.type and len(prepared.targets()) == 6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("precision", "dtype"), [("32-true", torch.float32), ("64-true", torch.float64)])
def test_lightning_trains_on_batches(labelled, precision, dtype, tmp_path):
    lightning, seen = pytest.importorskip("lightning"), []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 1, 1)

        def training_step(self, batch, number):
            targets = batch.targets()
            seen.append((batch["image"].dtype, batch.size, targets[0]["boxes"].device == self.device))
            loss = self.layer(batch["image"]).square().mean()
            self.log("loss", loss, on_epoch=True, batch_size=batch.size)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(devices=1, max_epochs=2, precision=precision, default_root_dir=tmp_path, **quiet)
    trainer.fit(Model(), batches(labelled, [{"use": "normalize", "output": "image"}], 4, shuffle=True))
    assert seen == [(dtype, 4, True), (dtype, 2, True)] * 2
