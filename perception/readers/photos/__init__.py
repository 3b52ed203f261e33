"""Photos, and the formats in which people label them: COCO, YOLO and Pascal VOC."""
