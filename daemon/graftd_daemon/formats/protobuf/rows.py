"""How these formats are recognised. Every open imports this, so it must stay light."""

from graftd_daemon.formats.api import Format
from graftd_daemon.formats.protobuf import signatures

ROWS = [
    Format("graphdef", "a GraphDef", "tensorflow.graphdef", signatures.graphdef, (".pb",)),
    Format(
        "graphdef-text", "a text GraphDef", "tensorflow.graphdef.text", signatures.text, (".pbtxt",)
    ),
    Format("onnx", "an ONNX model", "onnx", signatures.onnx, (".onnx",)),
]
