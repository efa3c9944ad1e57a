"""Frozen TensorFlow graphs and ONNX models."""
