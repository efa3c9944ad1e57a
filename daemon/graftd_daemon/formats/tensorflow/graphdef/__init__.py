"""TensorFlow's GraphDef, read and written without TensorFlow."""

from graftd_daemon.formats.api import Codec
from graftd_daemon.formats.tensorflow.graphdef.reader import read
from graftd_daemon.formats.tensorflow.graphdef.writer import plan

CODEC = Codec(read, plan)
