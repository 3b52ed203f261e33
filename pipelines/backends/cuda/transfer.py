"""What a way of bringing tensors to the GPU has to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from gtpipe.perception.model.element_type import Array
from gtpipe.sentis.device import DeviceArray

Task = Callable[[], object]


class Transfer(ABC):
    """A column on its way into one array on the GPU. Its methods are called in the order in which they stand here."""

    sent: int
    """The bytes that are uploaded."""
    decoded = 0
    """The bytes of work memory that the array takes."""

    @abstractmethod
    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[Task]:
        """Read into `staged` all that needs no GIL, on that many threads. Returns tasks that read the rest.

        `staged` and `uploaded` are this transfer's `sent` bytes on the host and on the device.
        """

    def describe(self) -> None:  # noqa: B027 - optional
        """Add to `staged` what decoding needs to know. Then it is uploaded."""

    @abstractmethod
    def array(self, room: int) -> DeviceArray:
        """Queue the decoding, within that many bytes if it can."""

    def fetch_status(self) -> None:  # noqa: B027 - optional
        """Queue the download of how the decoding went."""

    def check(self) -> None:  # noqa: B027 - optional
        """Raise if a tensor is damaged."""
