"""Sentis's ops against PyTorch and onnxruntime, and fused chains against torch.compile. Outputs are checked equal.

A ratio is the peer's time over ours, so above 1 is a win. PyTorch keeps its defaults, TF32 convolutions among them.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from ops_rows import CHAINS, NEEDS_LONG, ROWS, STREAMING, Row, operands

from gtpipe.sentis import CPUOps, GPUPixelOps, TensorFloat, TensorInt, fused

BATCH = {"cpu": 2, "gpu": 32}
_CALLS_A_SAMPLE = 10


def seconds_on_cpu(call: Callable[[], Any]) -> float:
    """The median call. The pause lets the last contender's threads stop spinning."""
    time.sleep(0.1)
    call()
    samples, end = [], time.perf_counter() + 0.25
    while len(samples) < 7 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def seconds_on_gpu(call: Callable[[], Any]) -> float:
    """The median of some runs of calls, by the host's clock, so that launching counts too."""
    samples = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS_A_SAMPLE):
            call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / _CALLS_A_SAMPLE)
    return statistics.median(samples[1:])


def onnx_call(row: Row, tensors: list[torch.Tensor], threads: int) -> Callable[[], Any]:
    """The row as a model of one node, whose weights are constants so that onnxruntime may repack them."""
    helper, feeds, constants = onnx.helper, {}, []
    names = [f"x{at}" for at in range(len(tensors))]
    for at, tensor in enumerate(tensors):
        if at and row.family in ("product", "convolution"):
            constants.append(onnx.numpy_helper.from_array(tensor.numpy(), names[at]))
        else:
            feeds[names[at]] = tensor.numpy()
    for value in row.constants:
        names.append("" if value is None else f"x{len(names)}")
        if value is not None:
            array = np.array(value, np.float32 if np.array(value).dtype.kind == "f" else np.int64)
            constants.append(onnx.numpy_helper.from_array(array, names[-1]))
    outputs = ["y", "indices"] if row.onnx == "TopK" else ["y"]
    graph = helper.make_graph(
        [helper.make_node(row.onnx, names, outputs, **row.attributes)],
        row.name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for key, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        constants,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)


def _first(result: Any) -> torch.Tensor:
    return torch.from_dlpack(result[0] if isinstance(result, list | tuple) else result)


def check_equal(row: Row, ours: Any, theirs: Any) -> None:
    ours, theirs = _first(ours).float(), _first(theirs).float()
    if row.family == "random":  # the generators differ, so only the distributions can agree
        ours, theirs = (torch.stack([draws.mean(), draws.std()]) for draws in (ours, theirs))
    share = 5e-3 if row.family == "random" or (row.family == "convolution" and ours.is_cuda) else 2e-4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=share * float(theirs.abs().max()), msg=lambda m: row.name + m)


class Bench:
    """The operands of one backend, which all contenders share."""

    def __init__(self, backend: str, threads: int) -> None:
        self.on_gpu, self.threads = backend == "gpu", threads
        self.ops = GPUPixelOps() if self.on_gpu else CPUOps(threads=threads)
        self.seconds = seconds_on_gpu if self.on_gpu else seconds_on_cpu
        makers = operands(BATCH[backend])
        self.tensor = functools.cache(
            lambda name: torch.from_numpy(makers[name]()).to("cuda" if self.on_gpu else "cpu")
        )
        torch.set_num_threads(threads)

    def calls(self, row: Row) -> tuple[Callable[[], Any], dict[str, Callable[[], Any]]]:
        """Our call, and each peer's."""
        tensors = [self.tensor(name) for name in row.inputs.split()]
        own = [(TensorFloat if x.is_floating_point() else TensorInt).from_dlpack(x) for x in tensors]
        if row.name in NEEDS_LONG:
            tensors = [x if x.is_floating_point() else x.long() for x in tensors]
        if row.inputs.startswith("mask"):
            tensors[0] = tensors[0].bool()
        peers = {"torch": functools.partial(row.torch, *tensors)}
        if row.family == "chain":
            peers["compiled"] = functools.partial(torch.compile(row.torch), *tensors)
        elif not self.on_gpu:
            peers["onnxruntime"] = onnx_call(row, tensors, self.threads)
        return functools.partial(fused(row.ours) if row.family == "chain" else row.ours, self.ops, *own), peers

    def copy_rate(self) -> float:
        """Bytes read and written in a second."""
        source, target = self.tensor("image"), torch.empty_like(self.tensor("image"))
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    def table(self, rows: list[Row]) -> None:
        ratios, copy_rate = {}, self.copy_rate()
        print(f"copy: {copy_rate / 1e9:.0f} GB/s. Times are in ms.")
        for row in rows:
            ours, peers = self.calls(row)
            for peer in peers.values():
                check_equal(row, ours(), peer())
            own, theirs = self.seconds(ours), {name: self.seconds(peer) for name, peer in peers.items()}
            ratios[row.name] = min(theirs.values()) / own
            line = f"{row.name:26} {own * 1e3:7.3f}"
            line += "".join(f" | {name} {each * 1e3:7.3f} {each / own:5.2f}x" for name, each in theirs.items())
            if self.on_gpu and row.family in (*STREAMING, "chain"):
                moved = _first(ours()).nbytes + sum(self.tensor(name).nbytes for name in row.inputs.split())
                line += f" | {moved / own / copy_rate:4.0%} of copy"
            print(line, flush=True)
        worst = min(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        print(f"Against the faster peer: geometric mean {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})\n")

    def tiny(self) -> None:
        ours, theirs = TensorFloat([4], [1, 2, 3, 4]), torch.tensor([1.0, 2, 3, 4])
        calls = {"gtpipe": lambda: self.ops.add(ours, ours), "torch": lambda: torch.add(theirs, theirs)}
        for name, call in calls.items():
            each = seconds_on_cpu(lambda call=call: [call() for _ in range(100)]) / 100
            print(f"add on 4 values, {name}: {each * 1e6:.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BATCH)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of every contender")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the names or families of the rows to run")
    arguments = parser.parse_args()
    bench = Bench(arguments.backend, arguments.threads)
    device = torch.cuda.get_device_name() if bench.on_gpu else f"{arguments.threads} threads"
    print(f"{device}, batches of {BATCH[arguments.backend]}, torch {torch.__version__}, ort {onnxruntime.__version__}")
    for rows in (ROWS, CHAINS) if bench.on_gpu else (ROWS,):
        if chosen := [row for row in rows if any(word in f"{row.family} {row.name}" for word in arguments.only)]:
            bench.table(chosen)
    if not bench.on_gpu:
        bench.tiny()


if __name__ == "__main__":
    main()
