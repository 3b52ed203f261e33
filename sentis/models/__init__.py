"""Reading ONNX models, and running them through `Ops`. Nothing here holds a kernel."""
