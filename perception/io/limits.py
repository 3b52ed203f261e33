"""What readers refuse, so that a damaged header or file cannot exhaust memory."""

MAX_PIXELS = 8192 * 8192
"""Per image. A 5376x3040 frame has a quarter of this."""

MAX_IMAGE_BYTES = 2 * 1024**3
"""Per image, as a file and once decoded: twice the largest image in four float channels."""

MAX_JSON_BYTES = 1024**3
"""Per file. A frame of 100,000 objects, each with boxes, a mask and metrics, takes about 200 MB."""

MAX_TEXT_BYTES = 4 * 1024**2
"""A YAML or XML file, or a list of classes."""

MAX_JOINTS = 4096
"""The keypoints of one object in COCO or YOLO."""

MAX_JSON_DEPTH = 100
"""Lists and objects inside one another. Unity's own records reach 10."""

MAX_TENSOR_BYTES = 2**31 - 1
"""One capture's tensor. Arrow counts its elements in 32 bits."""

MAX_RANK = 32
"""A tensor's axes."""

MAX_ROWS = 10_000_000
"""In one NumPy, Arrow or Parquet file. Each takes a few hundred bytes of memory while the file is open."""

MAX_COLUMNS = 4096
"""Columns made from users' tensors, and fields that custom labelers add to objects."""
