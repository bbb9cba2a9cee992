"""Ways out of the process: the saved format, and ONNX."""
