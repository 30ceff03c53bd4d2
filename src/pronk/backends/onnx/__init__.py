"""Run ONNX graphs on ONNX Runtime, and write the decoder as one."""
