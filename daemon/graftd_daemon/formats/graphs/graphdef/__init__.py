"""TensorFlow's GraphDef, read and written without TensorFlow."""

from graftd_daemon.formats.graphs.graphdef.reading import read
from graftd_daemon.formats.graphs.graphdef.writing import plan

__all__ = ["plan", "read"]
