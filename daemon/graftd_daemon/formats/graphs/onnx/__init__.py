"""ONNX models, read and written without the onnx package."""

from graftd_daemon.formats.graphs.onnx.reading import read
from graftd_daemon.formats.graphs.onnx.writing import plan

__all__ = ["plan", "read"]
