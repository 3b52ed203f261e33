"""gtpipe for PyTorch: map-style datasets for a DataLoader, and `batches` as torch tensors."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gtpipe.torch needs PyTorch. Install it with: pip install torch", name="torch") from error

from gtpipe.torch.batch import Batch
from gtpipe.torch.datasets import Dataset, Detection, collate
from gtpipe.torch.loader import Batches, batches

__all__ = ["Batch", "Batches", "Dataset", "Detection", "batches", "collate"]
