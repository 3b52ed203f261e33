"""Read what `gtpipe process --pipeline examples/feed.toml` wrote: python examples/read_back.py DATASET"""

import sys

import gtpipe

data = gtpipe.open(sys.argv[1])
capture = data[0]
print(f"Capture 0: image {capture['image'].numpy().shape}, fx {capture['camera']['fx']:.1f}")
for box in capture["boxes2d"][:3]:
    print(f"  {box['label']}: {box['width']:.0f}x{box['height']:.0f} at ({box['x']:.0f}, {box['y']:.0f})")

for batch in gtpipe.batches(data, batch_size=4, split="all", shuffle=True):
    print(f"Batch: images {batch['image'].shape}, {sum(map(len, batch['boxes2d']))} boxes")
