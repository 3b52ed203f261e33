"""Real models: on the CPU against onnxruntime with the same threads, and on the GPU against eager float32 PyTorch.

A ratio is the peer's time over ours, so above 1 is a win. Outputs are checked to agree within 1e-3.
The checkpoints come from Hugging Face, and are exported once into --models. Where that cannot be reached,
--untrained times ResNet-18 and DINOv2-small with random weights.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from ops import seconds_on_gpu

from gtpipe.sentis import ModelLoader, TensorFloat, WorkerFactory

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from checkpoints import CHECKPOINTS, exported

BATCHES = {"cpu": [1, 8], "gpu": [1, 32]}
_TURNS = 3


class Untrained(torch.nn.Module):
    """The layers of a checkpoint, with the same random weights each time."""

    NAMES = "resnet18", "dinov2-small"

    def __init__(self, name: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        if name == "resnet18":
            from torchvision.models import resnet18

            self.model = resnet18()
        else:
            from transformers import Dinov2Config, Dinov2Model

            self.model = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518))

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        result = self.model(images)
        return [getattr(result, "last_hidden_state", result)]


def seconds_on_cpu(*calls: Callable[[], Any]) -> list[float]:
    """The median time of each. They take turns, with a pause in which the last one's threads stop spinning."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(_TURNS):
        for call, own in zip(calls, samples, strict=True):
            time.sleep(0.1)
            end = time.perf_counter() + 0.3
            while (start := time.perf_counter()) < end:
                call()
                own.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))


def onnxruntime_peer(path: Path, threads: int) -> Callable[[np.ndarray], list[Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"image": images})


def torch_peer(name: str) -> Callable[[torch.Tensor], list[Any]]:
    """In float32 throughout, as ours is, with cuDNN's fastest algorithms."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch.inference_mode()(CHECKPOINTS[name].load().eval().cuda())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BATCHES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()], help="on the CPU")
    parser.add_argument("--batches", type=int, nargs="+")
    parser.add_argument("--only", nargs="+", choices=CHECKPOINTS)
    parser.add_argument("--untrained", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--models", type=Path, default=Path("demo/models"))
    arguments = parser.parse_args()
    names, folder = arguments.only or list(Untrained.NAMES if arguments.untrained else CHECKPOINTS), arguments.models
    if arguments.untrained:
        if not set(names) <= set(Untrained.NAMES):
            parser.error(f"--untrained has only {' and '.join(Untrained.NAMES)}")
        folder /= "untrained"
        for name in names:
            CHECKPOINTS[name] = CHECKPOINTS[name]._replace(load=functools.partial(Untrained, name))
    on_gpu = arguments.backend == "gpu"
    peer_name = f"torch {torch.__version__}" if on_gpu else f"onnxruntime {onnxruntime.__version__}"
    print(f"Times are in ms for a batch. The peer is {peer_name}.")
    for name in names:
        model = ModelLoader.load(path := exported(name, folder))
        for threads in [None] if on_gpu else dict.fromkeys(arguments.threads):
            worker = WorkerFactory.create_worker(arguments.backend, model, threads=threads)
            peer = torch_peer(name) if threads is None else onnxruntime_peer(path, threads)
            for batch in arguments.batches or BATCHES[arguments.backend]:
                images: Any = np.random.default_rng(0).standard_normal((batch, *CHECKPOINTS[name].shape), np.float32)
                images = torch.from_numpy(images).cuda() if on_gpu else images
                calls = (
                    functools.partial(worker.execute, TensorFloat.from_dlpack(images)),
                    functools.partial(peer, images),
                )
                start = time.perf_counter()
                calls[0]()
                first = time.perf_counter() - start
                for output, wanted in zip(model.outputs, calls[1](), strict=True):
                    wanted = wanted.cpu().numpy() if on_gpu else wanted
                    np.testing.assert_allclose(worker.peek_output(output).numpy(), wanted, rtol=0, atol=1e-3)
                own, theirs = map(seconds_on_gpu, calls) if on_gpu else seconds_on_cpu(*calls)
                where = torch.cuda.get_device_name() if on_gpu else f"threads {threads}"
                line = f"{name:13} {where}, batch {batch:2} | gtpipe {own * 1e3:7.1f} | peer {theirs * 1e3:7.1f}"
                print(f"{line} | {theirs / own:4.2f}x | first call {first:.1f} s", flush=True)


if __name__ == "__main__":
    main()
