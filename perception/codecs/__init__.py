"""PNG, JPEG and EXR, and the codec of packed datasets."""
