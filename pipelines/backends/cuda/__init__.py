"""Running pipelines on the GPU, beside a trainer."""
