"""Commands for GraphDef and ONNX models."""
