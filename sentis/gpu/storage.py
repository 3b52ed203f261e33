"""Storage in GPU memory."""

from gtpipe.sentis.enums import DeviceType
from gtpipe.sentis.storage import HostArray, TensorData, check_range


class TextureTensorData(TensorData):
    """Cells in GPU memory. The name is Unity's; the memory is linear."""

    device_type = DeviceType.GPU

    def download(self, dst_count: int, src_offset: int = 0) -> HostArray:
        check_range(src_offset, dst_count, self.max_capacity)
        cells: HostArray = self._cells[src_offset : src_offset + dst_count].get()
        return cells
