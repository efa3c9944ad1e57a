"""ONNX models, read and written without the onnx package."""

from graftd_daemon.formats.onnx.reader import read
from graftd_daemon.formats.onnx.writer import plan

__all__ = ["plan", "read"]
