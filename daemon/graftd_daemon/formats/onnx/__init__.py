"""ONNX models, read and written without the onnx package."""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.onnx.reader import read
from graftd_daemon.formats.onnx.writer import plan

CODEC = Codec(read, plan)
